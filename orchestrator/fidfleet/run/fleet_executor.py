"""Runs a job on Celery workers."""

import time
from dataclasses import dataclass, replace

from fidfleet.plan.stager import InputStager
from fidfleet_storage.records.job import Job, Round, Submission
from fidfleet_storage.records.result import Result, ShardCounts
from fidfleet_storage.repositories.joblog import JobLog


@dataclass(frozen=True)
class FleetExecutor:
    """Uploads a job's inputs and submits it through the store, where dispatchers pick it up."""

    stager: InputStager

    def check(self, job: Job) -> None:
        """Do nothing, since only the workers can tell whether they can run the job."""

    def start(self, job: Job, pending: list[str]) -> None:
        self.submit(job, pending)

    def run(self, job: Job, pending: list[str]) -> Result:
        from fidfleet.dispatch.follow import follow  # Celery is slow to import

        try:
            result = follow(self.stager.workspace, self.submit(job, pending), self.stager.progress)
        except KeyboardInterrupt:
            self.stager.progress.note(f"The job stays open until: fidfleet cancel {job.id}")
            raise
        return replace(result, shards=ShardCounts(len(pending), len(job.work()) - len(pending)))

    def submit(self, job: Job, pending: list[str]) -> Round:
        """Upload the inputs, and open the job for dispatchers."""
        log, settings = JobLog(self.stager.store), self.stager.workspace.settings
        self.stager.stage()
        submission = Submission(
            time=time.time(),
            queue=settings.queue,
            priority=settings.priority,
            time_limit=settings.time_limit,
            batch_size=settings.batch_size,
            reused=len(job.work()) - len(pending),
        )
        return log.open(job.id, submission)
