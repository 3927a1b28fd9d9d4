"""Decides whether a checkpoint is really worse than the best one before it.

In a long flat run the best checkpoint is merely the luckiest, and each night is another chance of
a false alarm. So the bar rises with the number of checkpoints: the chances for all of them, each
against any earlier one, add up to `_RISK` however long the run lasts.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from fidfleet.nightly.series import in_order
from fidfleet.nightly.watch import Watch
from fidfleet.results.comparison import compare_jobs
from fidfleet.workspace import Workspace
from fidfleet_storage.records.nightly import Point

_RISK = 0.05
_RECENT = 50  # checkpoints whose jitter counts
_MIN_TURNS = 5  # so that one bad checkpoint does not hide the next


def flag_regression(
    point: Point, others: Iterable[Point], watch: Watch, workspace: Workspace
) -> Point:
    """Mark a point that is really worse than the best of the `others` at or before its step.

    Later steps are ignored, since an early checkpoint that arrives late is expected to be worse.
    """
    earlier = [
        other
        for other in in_order(others)
        if other.score and (point.step is None or (other.step or 0) <= point.step)
    ]
    if point.error or not earlier:
        return point
    best = min(earlier, key=_at_worst)
    margin = watch.config.margin.at(_at_worst(best))
    if point.fid and best.fid and point.fid.value - best.fid.value <= margin:
        return point
    # A forecast is compared with one from the same noise and count, so that the noise cancels.
    target = None if point.fid and best.fid else watch.spec.forecast
    a, b = ([str(each.first_job if target else each.job)] for each in (point, best))
    found = compare_jobs(workspace, a, b, forecast=target)
    scores = [each.score.value for each in earlier if each.score]
    if found.difference <= max(margin, least_regression(found.stderr, scores)):
        return point
    overwritten = f" as it was in job {best.job}" * (best.checkpoint == point.checkpoint)
    return replace(point, worse_than=best.checkpoint + overwritten, worse_by=found.difference)


def _at_worst(point: Point) -> float:
    """Return a point's measured FID, or else the top of its forecast's interval."""
    assert point.score and point.score.interval
    return point.score.value if point.fid else point.score.interval[1]


def least_regression(stderr: float, earlier: Sequence[float]) -> float:
    """Return the rise above the best of the `earlier` scores, in step order, that raises an alarm.

    `stderr` is the standard error of that rise from sampling.
    """
    rivals = len(earlier)
    z = -NormalDist().inv_cdf(_RISK / (rivals * (rivals + 1)) / rivals)
    return z * max(stderr, _jitter(earlier[-_RECENT:])) + 1e-9


def _jitter(scores: Sequence[float]) -> float:
    """Estimate how much neighbouring checkpoints differ by chance, as a standard deviation.

    It goes by the steps on both sides of a turn, since a trend in either direction has none.
    """
    steps = np.diff(scores)
    turns = steps[:-1] * steps[1:] < 0
    if (count := int(turns.sum())) < _MIN_TURNS:
        return 0.0
    sizes = np.abs([steps[:-1][turns], steps[1:][turns]])
    capped = np.minimum(sizes, 3 * np.median(sizes))  # so that a spike counts for little
    return float(np.sqrt(np.mean(capped**2))) * (1 + 2 / count)  # few turns leave it uncertain
