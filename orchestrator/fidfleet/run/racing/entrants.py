"""Scores the cells of a race as ordinary jobs, so that the store keeps all its progress."""

from collections.abc import Sequence
from dataclasses import dataclass

from fidfleet.metrics.registry import FORECAST
from fidfleet.plan.generated import with_count
from fidfleet.plan.job import JobPlanner
from fidfleet.plan.stager import InputStager
from fidfleet.results.finished import finished_job
from fidfleet.results.residuals import residuals_of
from fidfleet.run.many import JobRunner
from fidfleet.run.racing.race import Estimate
from fidfleet_storage.errors import BadInput, FidfleetError
from fidfleet_storage.records.job import Job
from fidfleet_storage.records.labels import JobLabel
from fidfleet_storage.records.result import MetricValue, Result
from fidfleet_storage.records.sets import ImageSet


@dataclass
class Entrant:
    """One generator in a race, and how far it has come.

    Attributes:
        title: What progress messages call it.
        samples: Its planned set, of any count.
        label: The name and tags of its jobs.
        job: The id of its largest job.
        result: That of its largest finished job.
        error: Why it failed, if it has.
    """

    title: str
    samples: ImageSet
    label: JobLabel
    job: str | None = None
    result: Result | None = None
    error: FidfleetError | None = None


def at_full_count(metrics: dict[str, MetricValue]) -> MetricValue:
    """Return a job's forecast if it has one, and otherwise its measured FID."""
    return metrics.get(FORECAST, metrics["fid"])


@dataclass(frozen=True)
class Entrants:
    """The cells of a race, with the means to score them. `full` is the count that decides it."""

    cells: Sequence[Entrant]
    full: int
    planner: JobPlanner
    stager: InputStager
    runner: JobRunner

    def measure(self, indices: Sequence[int], count: int) -> dict[int, Estimate]:
        """Score some cells on `count` samples, as a `race.Measure`."""
        shard_size, estimates = self.stager.workspace.settings.shard_size, {}
        jobs: list[tuple[Job, JobLabel]] = []
        for cell in (self.cells[index] for index in indices):
            samples = with_count(cell.samples, count, shard_size)
            jobs.append((self.planner.job_toward(samples, self.full), cell.label))
        for done, (place, outcome) in enumerate(self.runner.run(jobs), start=1):
            cell, job = self.cells[indices[place]], jobs[place][0]
            if isinstance(outcome, Result):
                try:
                    estimates[indices[place]] = self._estimate(outcome)
                except BadInput as error:
                    outcome = error
            if not isinstance(outcome, Result):
                cell.job, cell.error = job.id, outcome
            elif not cell.result or (cell.result.samples.count or 0) <= count:
                cell.job, cell.result = job.id, outcome
            text = at_full_count(outcome.metrics) if isinstance(outcome, Result) else "failed"
            self.stager.progress.note(
                f"{count:,} samples, {done}/{len(jobs)}, {cell.title}: {text}"
            )
        return estimates

    def _estimate(self, result: Result) -> Estimate:
        if FORECAST not in result.metrics:
            return Estimate(result.fid)
        job, _, inputs = finished_job(self.stager.inputs, result.job)
        residuals = residuals_of(self.stager.store, job, FORECAST, inputs)
        return Estimate(result.metrics[FORECAST].value, residuals)
