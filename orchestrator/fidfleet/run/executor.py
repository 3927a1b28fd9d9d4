"""The interface for computing a planned job, whether in this process or on a fleet."""

from typing import Protocol

from fidfleet_storage.records.job import Job
from fidfleet_storage.records.result import Result


class Executor(Protocol):
    """Computes a job's missing shards, and then reduces the job to a result.

    Every executor computes with `ShardRunner`, stores with `BackgroundWriter`, reduces with
    `reduce_job`, and gives up on damaged shards by `policy.failure`.

    `pending` lists the ids of the missing shards. A fleet uses it only for the counts in the
    result, since its dispatcher finds the missing shards itself. A fleet also checks a whole
    reference only in the reduce, whereas one process does so before it samples.
    """

    def check(self, job: Job) -> None:
        """Raise an error if the job clearly cannot run. Called before --recompute deletes data."""

    def start(self, job: Job, pending: list[str]) -> None:
        """Start the job, and return once it no longer needs the caller's files, done or not."""

    def run(self, job: Job, pending: list[str]) -> Result:
        """Run the job to its end and return its result, or raise `JobFailed`.

        The result's `shards` says how many shards this call computed and reused.
        """
