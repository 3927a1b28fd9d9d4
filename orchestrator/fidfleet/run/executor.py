"""The interface for computing a planned job, whether in this process or on a fleet."""

from typing import Protocol

from fidfleet_storage.records.job import Job
from fidfleet_storage.records.result import Result


class Executor(Protocol):
    """Computes a job's missing shards, and then reduces the job to a result.

    In `start` and `run`, `pending` lists the ids of the shards to compute. Every executor computes
    with `ShardRunner`, stores with `BackgroundWriter` and reduces with `reduce_job`. They differ
    only in which process does so, and in where events are logged.
    """

    def check(self, job: Job) -> None:
        """Raise an error if the job clearly cannot run. Called before --recompute deletes data."""

    def start(self, job: Job, pending: list[str]) -> None:
        """Start the job, and return once it no longer needs the caller's files, done or not."""

    def run(self, job: Job, pending: list[str]) -> Result:
        """Run the job to its end and return its result, or raise `JobFailed`.

        The result's `shards` says how many shards this call computed and reused.
        """
