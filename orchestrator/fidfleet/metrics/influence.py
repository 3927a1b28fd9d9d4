"""Error bars for any metric, from how much each sample moves it (its influence)."""

import numpy as np
from numpy.typing import ArrayLike

Z_95 = 1.959964


def residuals(influence: np.ndarray, classes: int | None = None) -> np.ndarray:
    """Centre and scale influences, so that their norm is the metric's standard error.

    For two scores of the same noise, the norm of the difference is that of the scores' difference.
    With balanced labels, sample `i` is of class `i % classes` under every seed, so the differences
    between the classes add no noise, and each class is centred separately.
    """
    count, groups = len(influence), usable_classes(len(influence), classes)
    labels = np.arange(count) % groups
    means = np.bincount(labels, influence) / np.bincount(labels)
    return np.asarray((influence - means[labels]) / np.sqrt(count * (count - groups)))


def usable_classes(count: int, classes: int | None) -> int:
    """Return the number of balanced classes if each has two of `count` samples, and otherwise 1."""
    return classes if classes and count >= 2 * classes else 1


def standard_error(influence: np.ndarray, classes: int | None = None) -> float:
    """Compute the standard error of a metric. The arguments are those of `residuals`."""
    return float(np.linalg.norm(residuals(influence, classes)))


def interval(value: float, stderr: float, lowest: float = -np.inf) -> tuple[float, float]:
    """Return the 95% interval of a value that cannot be below `lowest`."""
    return max(lowest, value - Z_95 * stderr), value + Z_95 * stderr


def is_noise(difference: ArrayLike, stderr: ArrayLike, quantile: float = Z_95) -> np.ndarray:
    """Whether each difference is within its 95% interval of zero, or is mere rounding.

    `quantile` is the half-width of that interval, in standard errors.
    """
    return np.asarray(np.abs(difference) <= quantile * np.asarray(stderr) + 1e-9)
