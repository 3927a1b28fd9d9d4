"""Opens jobs for a comparison, and checks that their scores mean the same."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fidfleet.metrics.feature_set import FeatureSet
from fidfleet.metrics.metric import MetricInputs
from fidfleet.metrics.registry import FORECAST, find_metric, revisions_of
from fidfleet.results.finished import finished_job, outputs_required
from fidfleet.results.residuals import residuals_of
from fidfleet.results.superseding import refuse_superseded
from fidfleet.workspace import Workspace
from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import BadInput, Missing
from fidfleet_storage.records.job import Job
from fidfleet_storage.records.result import MetricValue, Result


@dataclass(frozen=True, eq=False)
class ComparedJob:
    """A finished job, with its `score` on the compared `metric`.

    For forecasts, the score of a job that has all the samples is its measured FID.
    """

    store: Store
    planned: Job
    result: Result
    inputs: MetricInputs
    metric: str
    score: MetricValue

    @property
    def seed(self) -> int | None:
        """The seed of its noise, or None if it cannot be paired with another job."""
        generator = self.result.samples.generator
        return generator.seed if generator and find_metric(self.metric).influence else None

    def residuals(self) -> np.ndarray:
        """Return the `influence.residuals` of its score."""
        is_measured = self.metric == FORECAST and self.inputs.forecast == self.planned.samples.count
        name = "fid" if is_measured else self.metric
        return residuals_of(self.store, self.planned, name, self.inputs)


def open_jobs(
    workspace: Workspace, names: Sequence[str], metric: str, forecast: int | None
) -> list[ComparedJob]:
    """Open finished jobs by id or name. The other arguments are those of `compare_jobs`."""
    if forecast and metric not in ("fid", FORECAST):
        raise BadInput(f"Only FID has forecasts. Leave out --forecast, or --metric {metric}.")
    found = [finished_job(workspace.inputs, name, workspace.settings.device) for name in names]
    if metric == FORECAST and not forecast:
        if len(targets := {job.forecast for job, _, _ in found} - {None}) != 1:
            raise BadInput("Say which count to compare the forecasts at, as in --forecast 50000.")
        forecast = targets.pop()
    jobs = []
    for job, result, inputs in found:
        refuse_superseded(result)
        if forecast:
            inputs, metric = replace(inputs, forecast=forecast), FORECAST
        score = _at_count(job, result, inputs) if forecast else _stored(job, result, metric)
        jobs.append(ComparedJob(workspace.retrying_store, job, result, inputs, metric, score))
    return jobs


def _stored(job: Job, result: Result, name: str) -> MetricValue:
    current = revisions_of([find_metric(name)]) or {}
    revisions = {k: v for k, v in (job.revisions or {}).items() if k.split("/")[0] == name}
    if name not in result.metrics or revisions != current:
        raise BadInput(f"Job {job.id} has no current {name}. Score it with --metrics {name}.")
    if result.metrics[name].stderr is None:
        raise BadInput(f"The metric {name} has no error bar, so no test is possible. Use fid.")
    return result.metrics[name]


def _at_count(job: Job, result: Result, inputs: MetricInputs) -> MetricValue:
    """Return a job's FID at `inputs.forecast` samples: measured, as stored, or worked out now."""
    if inputs.forecast == job.samples.count:
        return result.metrics["fid"]
    if inputs.forecast == job.forecast:
        return _stored(job, result, FORECAST)
    if job.samples.generator and job.samples.generator.prompts:  # whose order must be checked
        raise BadInput(
            f"Job {job.id} has prompts. First score it with --forecast {inputs.forecast}."
        )
    with outputs_required(job):
        return find_metric(FORECAST).evaluate(inputs)


def check_comparable(jobs: Sequence[ComparedJob]) -> None:
    """Raise `BadInput` unless the jobs have one protocol, reference and count."""
    first, ids = jobs[0], [job.planned.id for job in jobs]
    if len(jobs) > 2 and (twice := next((each for each in ids if ids.count(each) > 1), None)):
        raise BadInput(f"Job {twice} is given twice. Give each training run once.")
    for other in jobs[1:]:
        if problems := list(_incompatibilities(first, other)):
            raise BadInput(
                f"Jobs {first.planned.id} and {other.planned.id} cannot be compared: "
                f"{'; '.join(problems)}. Score both in the same way."
            )


def confounders(jobs: Sequence[ComparedJob]) -> Iterator[str]:
    """Yield the other differences between the jobs' samples that could move their scores."""
    generators = [each for job in jobs if (each := job.result.samples.generator)]
    if len({each.prompts for each in generators}) > 1:
        yield "The prompts differ"
    if len({(each.classes, each.labels) for each in generators}) > 1:
        yield "The labels differ"
    if len(sizes := dict.fromkeys(job.result.samples.resolution for job in jobs)) > 1:
        yield f"The resolution differs ({' against '.join(map(str, sizes))})"


def _incompatibilities(first: ComparedJob, second: ComparedJob) -> Iterator[str]:
    a, b = first.result, second.result
    if a.protocol.id != b.protocol.id:
        yield f"the protocol differs ({a.protocol} against {b.protocol})"
    if a.reference.id != b.reference.id and not (
        "live" in (first.planned.reference.kind, second.planned.reference.kind)
        and a.protocol.id == b.protocol.id
        and _have_same_features(first.inputs.reference, second.inputs.reference)
    ):
        one, other = (f"{each.reference}, id {each.reference.id[:8]}" for each in (a, b))
        yield f"the reference differs ({one} against {other})"
    if a.samples.count != b.samples.count and first.metric != FORECAST:
        yield f"the sample count differs ({a.samples.count:,} against {b.samples.count:,})"


def _have_same_features(a: FeatureSet, b: FeatureSet) -> bool:
    """Whether two references hold the same images, although one is live and so has another id.

    Their means must agree to within rounding, or a tenth of what exchanging one image would do.
    """
    if a.count != b.count or not a.count:
        return False
    try:
        first, second = a.factored, b.factored
    except Missing:
        return False
    limit = max(0.1 / a.count, 1e-5) * math.sqrt(first.variance)  # 1e-5 allows for rounding
    return bool(np.linalg.norm(first.mean - second.mean) <= limit)
