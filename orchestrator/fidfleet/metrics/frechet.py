"""The Fréchet distance between two Gaussians.

With covariances S = A Aᵀ and R = B Bᵀ, the trace of (S R)^½ is the sum of the singular values
of Aᵀ B. Pivoted Cholesky factors give that for singular covariances too, and it cannot come
out complex or negative as a general matrix root can.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy
from numpy.typing import ArrayLike

from fidfleet_storage.errors import BadInput
from fidfleet_storage.moments import Gaussian, is_covariance

# Singular values found through their squares lose precision. That matters if the covariance term
# is below this share of the total variance, and then a slower, exact SVD is used.
_NEARLY_EQUAL = 1e-3


@dataclass(frozen=True, eq=False)
class Factored:
    """A Gaussian whose covariance is `factor @ factor.T`.

    Attributes:
        mean: Of shape (D,), in float64.
        factor: Of shape (D, rank), in float64.
    """

    mean: np.ndarray
    factor: np.ndarray

    @classmethod
    def of(cls, gaussian: Gaussian) -> Self:
        """Factor a Gaussian's covariance by pivoted Cholesky decomposition."""
        # The transpose is the same symmetric matrix, in the column-major order that LAPACK uses.
        packed, pivots, rank, _ = scipy.linalg.lapack.dpstrf(gaussian.covariance.T)
        return cls(gaussian.mean, np.tril(packed.T[:, :rank])[np.argsort(pivots)])

    @property
    def variance(self) -> float:
        """The trace of the covariance."""
        return float(np.vdot(self.factor, self.factor))


@dataclass(frozen=True)
class Distance:
    """A squared Fréchet distance, split into the parts due to the means and the covariances."""

    mean_term: float
    covariance_term: float

    @property
    def value(self) -> float:
        """The whole distance, which FID reports."""
        return self.mean_term + self.covariance_term


def distance(a: Factored, b: Factored) -> Distance:
    """Compute the squared Fréchet distance between two factored Gaussians."""
    cross = a.factor.T @ b.factor
    gram = cross @ cross.T if len(cross) < cross.shape[1] else cross.T @ cross
    # NumPy's eigvalsh releases Python's lock, so that several distances can be found at once.
    return distance_given(a, b, cross, np.linalg.eigvalsh(gram))


def distance_given(a: Factored, b: Factored, cross: np.ndarray, squares: np.ndarray) -> Distance:
    """Like `distance`, given `cross = a.factor.T @ b.factor` and its squared singular values."""
    total = a.variance + b.variance
    covariance_term = total - 2 * np.sqrt(squares.clip(min=0)).sum()
    if covariance_term < _NEARLY_EQUAL * total:
        covariance_term = total - 2 * scipy.linalg.svdvals(cross).sum()
    return Distance(float(np.sum((a.mean - b.mean) ** 2)), max(0.0, float(covariance_term)))


def frechet_distance(mu1: ArrayLike, sigma1: ArrayLike, mu2: ArrayLike, sigma2: ArrayLike) -> float:
    """Compute the squared Fréchet distance between two normal distributions, as FID does.

    Args:
        mu1: The first mean, of shape (D,), or a scalar. Lists, arrays and tensors all work.
        sigma1: The first covariance, of shape (D, D), or a scalar variance.
        mu2: The second mean.
        sigma2: The second covariance.
    """
    first, second = _gaussian("1", mu1, sigma1), _gaussian("2", mu2, sigma2)
    if first.mean.shape != second.mean.shape:
        raise BadInput(f"mu1 has {len(first.mean)} values and mu2 has {len(second.mean)}.")
    return distance(Factored.of(first), Factored.of(second)).value


def _gaussian(number: str, mu: ArrayLike, sigma: ArrayLike) -> Gaussian:
    mean = np.atleast_1d(_as_float64(mu))
    covariance = np.atleast_2d(_as_float64(sigma))
    if mean.ndim != 1 or covariance.shape != mean.shape * 2:
        raise BadInput(
            f"mu{number} has shape {mean.shape} and sigma{number} has shape {covariance.shape}, "
            "but they must be (D,) and (D, D), or both scalars."
        )
    if not (np.isfinite(mean).all() and is_covariance(covariance)):
        raise BadInput(
            f"mu{number} and sigma{number} must be finite, and sigma{number} must be symmetric "
            "with no negative variance."
        )
    return Gaussian(mean, covariance)


def _as_float64(values: Any) -> np.ndarray:
    is_tensor = hasattr(values, "detach")  # detects a tensor without importing torch
    return np.asarray(values.detach().cpu().double() if is_tensor else values, dtype=np.float64)
