"""Predicts the FID of N samples from n of them. `spectrum.py` defines the symbols.

With few samples, the small eigenvalues of M are too small, which makes FID too high. Random matrix
theory says that N samples have, at a ridge of z/s, the degrees of freedom that n samples have at z.
The factor s follows from the samples' leverages, and from it how much tr M^½ will grow. This
adapts an estimator by Tiomoko and Couillet (arXiv 1903.03447). It is a heuristic, and
benchmarks/forecasts.py is the evidence for it.
"""

import math
from dataclasses import dataclass

import numpy as np
import scipy

from fidfleet.metrics.influence import interval
from fidfleet.metrics.jackknife import Jackknife, Pairs
from fidfleet_storage.records.result import MetricValue

_SAMPLES_PER_FEATURE = 1000 / 1024
_UNEVEN_CLASS_SIZE = 10  # from this many samples a class, one more or fewer hardly matters


@dataclass(frozen=True, eq=False)
class Forecast:
    """A predicted FID with its error bar, and each sample's influence on it."""

    score: MetricValue
    influence: np.ndarray


def least_count(features: int, classes: int | None, at_least: int = 0, step: int = 1) -> int:
    """Return the fewest samples, in a multiple of `step`, that a forecast holds for.

    It needs about as many as there are `features`. With balanced labels, it also needs two of each
    of the `classes`, and the same number of each unless they are many.
    """
    classes = classes or 1
    least = max(at_least, math.ceil(features * _SAMPLES_PER_FEATURE), 2 * classes)
    count = math.ceil(least / step) * step
    while count % classes and count < _UNEVEN_CLASS_SIZE * classes:
        count += step
    return count


def forecast(jackknife: Jackknife, target: int) -> Forecast:
    """Predict the FID of `target` samples. The `jackknife` must have kept its leverages."""
    spectrum, n = jackknife.spectrum, jackknife.spectrum.count
    assert jackknife.leverages is not None and target >= n
    leverages, share = jackknife.leverages.astype(float), n / target
    left_out = leverages / (1 - leverages)  # the leverage of a sample that is not yet in the set
    s = _ridge_factors(leverages.sum(axis=0), left_out, share)
    weights = spectrum.weights.astype(float)
    growth = 4 * spectrum.integral((s**-0.5 - 1) * (weights * (1 - weights)).sum(axis=0))
    value = spectrum.distance.value - spectrum.variance * (1 / n - 1 / target) - float(growth)

    # Integrating over the target's ridge z/s in place of z multiplies an integrand by this.
    log_ridges = np.log(spectrum.ridges)
    jacobian = s**-0.5 * (1 - scipy.interpolate.CubicSpline(log_ridges, np.log(s))(log_ridges, 1))
    at_target = np.log1p(share * s * left_out) / share * jacobian
    influence = jackknife.linear - n * spectrum.integral(at_target - leverages)

    def interaction(pairs: Pairs) -> float:
        """The mean effect on the target's FID of having both samples of a pair, times N²."""
        a, b = (s / (1 - each + share * s * each) for each in pairs.leverages)
        # Overlaps are measured with two of the class left out, which inflates them by this much.
        overlaps = pairs.overlaps / (1 + 2 * np.sqrt(pairs.overlaps))
        of_root = n**2 * spectrum.integral(overlaps * a * b * jacobian)
        return float(np.mean(2 * pairs.products + of_root))

    if jackknife.classes > 1:
        # Each sample has one classmate fewer than with random labels, so FID has less bias.
        excess = interaction(jackknife.pairs(0, 1, 0)) - interaction(jackknife.pairs(0, 1, 1))
        value += excess / 2 * (1 / n - 1 / target)
    value, stderr = max(value, 0.0), jackknife.standard_error(influence)
    score = MetricValue(value, stderr, interval(value, stderr, 0.0), {"forecast_samples": target})
    return Forecast(score, influence)


def _ridge_factors(freedom: np.ndarray, left_out: np.ndarray, share: float) -> np.ndarray:
    """At each ridge, solve Σ s δ / (1 + s δ share) = `freedom` for s, where δ is `left_out`.

    The sum is concave in s, and Newton's method starts below the root, so it cannot overshoot.
    """
    if not freedom.all():  # the samples are all the same
        return np.ones_like(freedom)
    s = freedom / left_out.sum(axis=0)
    for _ in range(100):
        damping = 1 / (1 + share * s * left_out)
        terms = left_out * damping
        step = (freedom - s * terms.sum(axis=0)) / np.einsum("ij,ij->j", terms, damping)
        s = s + step
        if np.all(np.abs(step) <= 1e-9 * s):
            break
    return np.asarray(s)
