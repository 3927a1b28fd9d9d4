"""Runs many jobs against one reference, so that each of them fails alone."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from fidfleet.plan.stager import InputStager
from fidfleet.run.fleet_executor import FleetExecutor
from fidfleet.run.jobs import recording_failure, work_left
from fidfleet.run.labelling import record_label
from fidfleet.run.local_executor import LocalExecutor, open_runner
from fidfleet_storage.errors import BadInput, FidfleetError, JobFailed, WorkerUnusable
from fidfleet_storage.records.job import Job, Round
from fidfleet_storage.records.labels import JobLabel
from fidfleet_storage.records.result import Result

if TYPE_CHECKING:
    from fidfleet_workers.shard.runner import ShardRunner

_OF_ONE_JOB = BadInput, JobFailed, WorkerUnusable  # unlike an outage, which would fail them all


class JobRunner:
    """Runs jobs side by side on a fleet, or else in turn with the models kept loaded.

    The models are unloaded when the stager's lifetime ends.
    """

    def __init__(self, stager: InputStager) -> None:
        self._stager, self._has_reference = stager, False

    def run(
        self, jobs: Sequence[tuple[Job, JobLabel]]
    ) -> Iterator[tuple[int, Result | FidfleetError]]:
        """Yield the position of each of the `jobs` with its result or its error, as it ends.

        A stored result is taken as it is, even if `gc` has deleted its features.
        """
        rounds: dict[int, Round] = {}
        for place, (job, label) in enumerate(jobs):
            with self._stager.nested() as stager:
                result, pending = work_left(job, stager, recompute=False)
                record_label(stager.store, job.id, label, is_done=result is not None)
                if result:
                    yield place, result
                elif stager.workspace.settings.broker:
                    try:
                        rounds[place] = FleetExecutor(stager.only_for(job)).submit(job, pending)
                    except BadInput as error:  # its checkpoint has changed since it was hashed
                        yield place, error
                else:
                    yield place, self._run_here(job, pending, stager)
        if rounds:
            from fidfleet.dispatch.follow import follow_all  # structlog is slow to import

            try:
                yield from follow_all(self._stager.workspace, rounds, self._stager.progress)
            except KeyboardInterrupt:
                self._stager.progress.note("The fleet finishes the jobs that were submitted.")
                raise

    def _run_here(
        self, job: Job, pending: list[str], stager: InputStager
    ) -> Result | FidfleetError:
        executor = LocalExecutor(
            stager, runner=self._runner if pending else None, keeps_models=True
        )
        if pending and not self._has_reference:  # a failure here is not one job's, and is raised
            executor.compute_reference(job, pending)
            self._has_reference = True
        try:
            with recording_failure(job, stager, executor):
                return executor.run(job, pending)
        except _OF_ONE_JOB as error:
            return error.with_traceback(None)  # whose frames would keep its model in memory

    @cached_property
    def _runner(self) -> "ShardRunner":
        return self._stager.lifetime.enter_context(open_runner(self._stager))
