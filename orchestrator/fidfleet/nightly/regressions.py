"""Decides whether a checkpoint is really worse than the best one before it.

In a long flat run the best checkpoint is merely the luckiest, and each night is another chance of
a false alarm. So the bar rises with the number of checkpoints: the chances for all of them, each
against any earlier one, add up to `_RISK` however long the run lasts.
"""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

_RISK = 0.05
_RECENT = 50  # checkpoints whose jitter counts
_MIN_TURNS = 5  # so that one bad checkpoint does not hide the next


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
