"""Tests whether one job's score, or one group's, is better than another's by more than chance."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, variance
from typing import Literal

import numpy as np
import scipy

from fidfleet.metrics.influence import Z_95, is_noise
from fidfleet.metrics.registry import FORECAST, find_metric
from fidfleet.results.comparable import ComparedJob, check_comparable, confounders, open_jobs
from fidfleet.results.options import differing
from fidfleet.workspace import Workspace
from fidfleet_storage.records.labels import TagValue
from fidfleet_storage.records.result import MetricValue

Verdict = Literal["a", "b", "tie"]

_RETRAINING = 0.013  # the share of FID by which training again moves it (arXiv 2606.20536)


@dataclass(frozen=True)
class Side:
    """One of two compared jobs, or groups of jobs.

    Attributes:
        job: Its id. For a group, the ids with commas between them.
        label: Where its samples came from.
        score: Its score on the compared metric. For a group, this and `fid` are means.
        options: As text, those of its options that the other jobs do not share.
        runs: For a group, each of its jobs.
    """

    job: str
    label: str
    fid: MetricValue
    score: MetricValue
    name: str | None
    tags: dict[str, TagValue]
    options: dict[str, str]
    runs: tuple["Side", ...] = ()


@dataclass(frozen=True)
class Comparison:
    """The outcome of `compare`.

    Attributes:
        metric: The name of the metric that was compared.
        a: The first job or group.
        b: The second.
        difference: a's score minus b's.
        stderr: The standard error of that difference.
        interval: The 95% interval of that difference.
        paired: Whether all the jobs shared their noise, which makes the interval narrower.
        verdict: The better side, or "tie".
        notes: Other differences between the jobs, which could explain the outcome.
        covers_retraining: Whether the interval includes the spread between a group's runs.
        within_retraining: For single jobs, whether training again could give such a gap in FID.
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
    covers_retraining: bool = False
    within_retraining: bool = False


def compare_jobs(
    workspace: Workspace,
    names_a: Sequence[str],
    names_b: Sequence[str],
    metric: str = "fid",
    forecast: int | None = None,
) -> Comparison:
    """Compare two groups of finished jobs, each given by id or name. A group may be one job.

    With `forecast`, it compares the FID that so many samples would give, in place of `metric`.
    """
    jobs = open_jobs(workspace, [*names_a, *names_b], metric, forecast)
    check_comparable(jobs)
    a, b, metric = jobs[: len(names_a)], jobs[len(names_a) :], jobs[0].metric
    sides = [_side(group, jobs) for group in (a, b)]
    difference = sides[0].score.value - sides[1].score.value
    weights = [1 / len(a)] * len(a) + [-1 / len(b)] * len(b)
    stderr, quantile = _with_spread_of_runs(_sampling_variance(jobs, weights), a, b)
    sign = 1 if find_metric(metric).better == "lower" else -1
    is_tie, is_group = is_noise(difference, stderr, quantile), len(jobs) > 2
    within = (
        metric in ("fid", FORECAST)
        and not (is_group or _share_a_checkpoint(jobs))
        and abs(difference) < _RETRAINING * fmean(side.score.value for side in sides)
    )
    notes = [f"{each}, and that alone can move the score." for each in confounders(jobs)]
    return Comparison(
        metric=metric,
        a=sides[0],
        b=sides[1],
        difference=difference,
        stderr=stderr,
        interval=(difference - quantile * stderr, difference + quantile * stderr),
        paired=jobs[0].seed is not None and len({job.seed for job in jobs}) == 1,
        verdict="tie" if is_tie else "a" if sign * difference < 0 else "b",
        notes=(*notes, *_notes_on_runs(a, b, within and not is_tie)),
        covers_retraining=is_group and not any(map(_share_a_checkpoint, (a, b))),
        within_retraining=within,
    )


def _sampling_variance(jobs: Sequence[ComparedJob], weights: Sequence[float]) -> float:
    """Compute the variance, over the noise, of a weighted sum of the jobs' scores.

    Jobs with the same seed are added sample by sample, so that what the noise does to all cancels.
    """
    by_noise: dict[object, list[tuple[ComparedJob, float]]] = {}
    for place, (job, weight) in enumerate(zip(jobs, weights, strict=True)):
        by_noise.setdefault((place,) if job.seed is None else job.seed, []).append((job, weight))
    total = 0.0
    for shared in by_noise.values():
        if len(shared) == 1:
            total += (shared[0][1] * (shared[0][0].score.stderr or 0)) ** 2
            continue
        combined = np.zeros(max(job.planned.samples.count for job, _ in shared))
        for job, weight in shared:  # forecasts may be from different counts
            combined[: job.planned.samples.count] += weight * job.residuals()
        total += float(combined @ combined)
    return total


def _with_spread_of_runs(
    sampling: float, a: Sequence[ComparedJob], b: Sequence[ComparedJob]
) -> tuple[float, float]:
    """Return a difference's standard error and 97.5% quantile, as in Welch's t-test.

    A side with one run is taken to vary as much as the other side's runs.
    """
    parts = [
        (
            variance(job.score.value for job in own) * (1 / len(own) + (len(other) == 1)),
            len(own) - 1,
        )
        for own, other in ((a, b), (b, a))
        if len(own) > 1
    ]
    total = sampling + sum(part for part, _ in parts)
    if not (uncertainty := sum(part**2 / freedom for part, freedom in parts)):
        return math.sqrt(total), Z_95
    return math.sqrt(total), float(scipy.special.stdtrit(total**2 / uncertainty, 0.975))


def _share_a_checkpoint(jobs: Sequence[ComparedJob]) -> bool:
    generators = [job.result.samples.generator for job in jobs]
    found = [str(each.checkpoint.identity()) for each in generators if each and each.checkpoint]
    return len(set(found)) < len(found)


def _notes_on_runs(
    a: Sequence[ComparedJob], b: Sequence[ComparedJob], is_small_gap: bool
) -> Iterator[str]:
    if is_small_gap:
        yield (
            f"The gap is under {_RETRAINING:.1%} of the score, which training again can give. It "
            "tells these models apart, but not their recipes. For that, compare groups of runs."
        )
    for name, own, other in (("a", a, b), ("b", b, a)):
        if _share_a_checkpoint(own):
            yield f"Jobs of {name} share a checkpoint, so their spread is not that of retraining."
        if len(own) == 1 < len(other):
            yield f"Side {name} has one run, which is taken to vary as much as the other side's."


def _side(group: Sequence[ComparedJob], everyone: Sequence[ComparedJob]) -> Side:
    varied, runs = differing([job.result.options or {} for job in everyone]), []
    for job in group:
        result, options = job.result, job.result.options or {}
        own = {key: options[key] for key in varied if key in options}
        label, fid = result.samples.label, result.metrics["fid"]
        runs.append(Side(result.job, label, fid, job.score, result.name, result.tags or {}, own))
    if len(runs) == 1:
        return runs[0]
    fid, score = _mean([run.fid for run in runs]), _mean([run.score for run in runs])
    ids, label = ",".join(run.job for run in runs), f"the mean of {len(runs)} runs"
    return Side(ids, label, fid, score, None, {}, {}, tuple(runs))


def _mean(scores: Sequence[MetricValue]) -> MetricValue:
    values = [each.value for each in scores]
    return MetricValue(fmean(values), details={"deviation": math.sqrt(variance(values))})
