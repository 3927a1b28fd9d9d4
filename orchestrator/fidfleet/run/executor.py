"""The interface between a planned job and whatever computes it."""

from typing import Protocol

from fidfleet_storage.records.job import Job
from fidfleet_storage.records.result import Result


class Executor(Protocol):
    """Computes the `pending` shards of a job, given by their ids, and then reduces the job.

    Every executor computes with `ShardRunner`, stores with `BackgroundWriter` and reduces with
    `reduce_job`. They differ only in which process does so, and in where events are logged.
    """

    def check(self, job: Job) -> None:
        """Raise if it is already clear that the job cannot run here, before anything is deleted."""

    def start(self, job: Job, pending: list[str]) -> None:
        """Return once the job no longer needs the caller's files. It may not have finished."""

    def run(self, job: Job, pending: list[str]) -> Result:
        """Return the result, counting the shards that this call computed, or raise `JobFailed`."""
