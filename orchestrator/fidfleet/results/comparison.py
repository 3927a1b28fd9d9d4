"""Tests whether one job's score is better than another's by more than sampling noise."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fidfleet.metrics.feature_set import FeatureSet
from fidfleet.metrics.influence import Z_95, is_noise, standard_error
from fidfleet.metrics.registry import find_metric, revisions_of
from fidfleet.results.finished import finished_job, outputs_required
from fidfleet.results.options import differing
from fidfleet.results.superseding import refuse_superseded
from fidfleet.workspace import Workspace
from fidfleet_storage.errors import BadInput, Missing
from fidfleet_storage.records.labels import TagValue
from fidfleet_storage.records.result import MetricValue, Result
from fidfleet_storage.repositories.influences import find_influence

Verdict = Literal["a", "b", "tie"]


@dataclass(frozen=True)
class Side:
    """One of two compared jobs.

    Attributes:
        label: Where its samples came from.
        score: Its score on the compared metric.
        options: As text, those of its options that the other job does not share.
    """

    job: str
    label: str
    fid: MetricValue
    score: MetricValue
    name: str | None
    tags: dict[str, TagValue]
    options: dict[str, str]


@dataclass(frozen=True)
class Comparison:
    """The outcome of `compare`.

    Attributes:
        metric: The name of the metric that was compared.
        a: The first job.
        b: The second job.
        difference: a's score minus b's.
        stderr: The standard error of that difference.
        interval: The 95% interval of that difference.
        paired: Whether the jobs shared their noise, which makes the interval narrower.
        verdict: The better job, or "tie".
        notes: Other differences between the jobs, which could explain the outcome.
    """

    metric: str
    a: Side
    b: Side
    difference: float
    stderr: float
    interval: tuple[float, float]
    paired: bool
    verdict: Verdict
    notes: tuple[str, ...]


def verdict(difference: float, stderr: float) -> Verdict:
    """Decide which job wins, given a's score minus b's on a metric where lower is better."""
    if is_noise(difference, stderr):
        return "tie"
    return "a" if difference < 0 else "b"


def compare_jobs(workspace: Workspace, name_a: str, name_b: str, name: str = "fid") -> Comparison:
    """Compare two finished jobs, each given by id or name, on the metric called `name`."""
    metric, device = find_metric(name), workspace.settings.device
    job_a, a, inputs_a = finished_job(workspace.inputs, name_a, device)
    job_b, b, inputs_b = finished_job(workspace.inputs, name_b, device)
    for job, each in ((job_a, a), (job_b, b)):
        refuse_superseded(each)
        revisions = {k: v for k, v in (job.revisions or {}).items() if k.split("/")[0] == name}
        if name not in each.metrics or revisions != (revisions_of([metric]) or {}):
            raise BadInput(f"Job {job.id} has no current {name}. Score it with --metrics {name}.")
        if each.metrics[name].stderr is None:
            raise BadInput(f"The metric {name} has no error bar, so no test is possible. Use fid.")
    same_reference = a.reference.id == b.reference.id or (
        "live" in (job_a.reference.kind, job_b.reference.kind)
        and a.protocol.id == b.protocol.id
        and _have_same_features(inputs_a.reference, inputs_b.reference)
    )
    if problems := list(_incompatibilities(a, b, same_reference)):
        raise BadInput(
            f"Jobs {a.job} and {b.job} cannot be compared: {'; '.join(problems)}. "
            "Score both in the same way."
        )
    score_a, score_b = a.metrics[name], b.metrics[name]
    first, second, influence = a.samples.generator, b.samples.generator, metric.influence
    paired = bool(influence and first and second and first.seed == second.seed)
    if paired and influence:  # subtracting sample by sample cancels the effect of the shared noise
        influences = []
        for job, inputs in ((job_a, inputs_a), (job_b, inputs_b)):
            stored = find_influence(workspace.retrying_store, job.id, name)
            with outputs_required(job):
                influences.append(influence(inputs) if stored is None else stored)
        stderr = standard_error(np.subtract(*influences, dtype=float))
    else:
        stderr = math.hypot(score_a.stderr or 0, score_b.stderr or 0)
    difference = score_a.value - score_b.value
    return Comparison(
        metric=name,
        a=_side(a, score_a, b),
        b=_side(b, score_b, a),
        difference=difference,
        stderr=stderr,
        interval=(difference - Z_95 * stderr, difference + Z_95 * stderr),
        paired=paired,
        verdict=verdict(difference if metric.better == "lower" else -difference, stderr),
        notes=tuple(f"{each}, and that alone can move the score." for each in _confounders(a, b)),
    )


def _side(result: Result, score: MetricValue, other: Result) -> Side:
    options = result.options or {}
    own = {key: options[key] for key in differing([options, other.options or {}]) if key in options}
    label, fid = result.samples.label, result.metrics["fid"]
    return Side(result.job, label, fid, score, result.name, result.tags or {}, own)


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


def _incompatibilities(a: Result, b: Result, same_reference: bool) -> Iterator[str]:
    if a.protocol.id != b.protocol.id:
        yield f"the protocol differs ({a.protocol} against {b.protocol})"
    if not same_reference:
        first, second = (f"{each.reference}, id {each.reference.id[:8]}" for each in (a, b))
        yield f"the reference differs ({first} against {second})"
    if a.samples.count != b.samples.count:
        yield f"the sample count differs ({a.samples.count:,} against {b.samples.count:,})"


def _confounders(a: Result, b: Result) -> Iterator[str]:
    first, second = a.samples.generator, b.samples.generator
    if first and second and first.prompts != second.prompts:
        yield "The prompts differ"
    if first and second and (first.classes, first.labels) != (second.classes, second.labels):
        yield "The labels differ"
    if a.samples.resolution != b.samples.resolution:
        yield f"The resolution differs ({a.samples.resolution} against {b.samples.resolution})"
