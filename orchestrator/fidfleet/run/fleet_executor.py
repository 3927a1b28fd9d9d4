"""Runs a job on Celery workers."""

import getpass
import os
from contextlib import suppress
from dataclasses import dataclass, replace

from fidfleet.plan.stager import InputStager
from fidfleet_storage.errors import Unavailable
from fidfleet_storage.records.job import Job, Round, Submission
from fidfleet_storage.records.result import Result, ShardCounts
from fidfleet_storage.repositories.joblog import JobLog
from fidfleet_storage.repositories.shard_lookup import SMALL_JOB
from fidfleet_workers.sources.names import printable


@dataclass(frozen=True)
class FleetExecutor:
    """Uploads a job's inputs and submits it through the store, where dispatchers pick it up."""

    stager: InputStager

    def check(self, job: Job) -> None:
        """Do nothing, since only the workers can tell whether they can run the job."""

    def start(self, job: Job, pending: list[str]) -> None:
        self.submit(job, pending)

    def run(self, job: Job, pending: list[str]) -> Result:
        from fidfleet.dispatch.follow import follow  # structlog is slow to import

        try:
            result = follow(self.stager.workspace, self.submit(job, pending), self.stager.progress)
        except KeyboardInterrupt:
            self.stager.progress.note(f"The job stays open until: fidfleet cancel {job.id}")
            raise
        total = len(job.work())
        if len(pending) == total > SMALL_JOB:  # none was looked up, so the reduce has counted them
            return result
        return replace(result, shards=ShardCounts(len(pending), total - len(pending)))

    def submit(self, job: Job, pending: list[str]) -> Round:
        """Upload the inputs, and open the job for dispatchers."""
        log, settings = JobLog(self.stager.store), self.stager.workspace.settings
        broker = self.stager.workspace.broker
        self.stager.stage()
        submission = Submission(
            time=broker.now(),
            queue=settings.queue,
            priority=settings.priority,
            time_limit=settings.time_limit,
            batch_size=settings.batch_size,
            reused=len(job.work()) - len(pending),
            owner=current_user(),
        )
        round_ = log.open(job.id, submission)
        with suppress(Unavailable):  # the leader also lists the store every second or so
            broker.note_job_change()
        return round_


def current_user() -> str:
    """Return the name under which this process submits and cancels jobs."""
    with suppress(KeyError, OSError):
        return printable(getpass.getuser())
    return str(os.getuid())  # as in a container whose user has no name
