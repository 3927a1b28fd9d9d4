"""The eigenvalue problem behind FID, and each sample's place in it.

Let the samples have mean m and covariance S, and the reference mean r and covariance B Bᵀ. FID is

    |m − r|² + tr S + tr B Bᵀ − 2 tr M^½,    where M = Bᵀ S B has the eigenvalues λ.

The root is an integral over a ridge z, since √λ = (1/2π) ∫ √z log(1 + λ/z) d(log z). Leaving out
one sample changes log det(1 + M/z) by log(1 − ℓ), where ℓ is its leverage at that ridge. So the
leverages give every leave-one-out FID exactly, with no further decomposition.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import scipy

from fidfleet.metrics.frechet import Distance, Factored, distance_given

BELOW_ONE = 1 - 1e-6
"""The limit on a leverage, which float32 rounding could otherwise take past 1."""


@dataclass(frozen=True, eq=False)
class Projected:
    """Some samples in the eigenvectors of M. Float32 is ample here, and twice as fast.

    Attributes:
        centred: Each sample minus m, of shape (N, D).
        scores: Of shape (N, len(λ)), scaled so that their squares sum to the leverage at z = 0.
    """

    centred: np.ndarray
    scores: np.ndarray


@dataclass(frozen=True, eq=False)
class Spectrum:
    """The FID of `count` samples, with the eigenvalues and eigenvectors of M.

    Attributes:
        distance: The FID.
        mean: m.
        gap: m − r.
        variance: tr S.
        eigenvalues: Those λ that are not zero, in ascending order.
        basis: Maps a centred sample to its `Projected.scores`.
    """

    count: int
    distance: Distance
    mean: np.ndarray
    gap: np.ndarray
    variance: float
    eigenvalues: np.ndarray
    basis: np.ndarray

    @classmethod
    def between(cls, samples: Factored, reference: Factored, count: int) -> Self:
        """Decompose M, given the Gaussian that was fitted to `count` samples."""
        cross = samples.factor.T @ reference.factor
        wide = len(cross) < cross.shape[1]
        gram = cross @ cross.T if wide else cross.T @ cross
        squares, vectors = scipy.linalg.eigh(gram, driver="evd", check_finite=False)
        # Directions in which either set has no variance are left out.
        kept = squares > squares.max(initial=0) * len(squares) * np.finfo(np.float64).eps
        vectors, singular = vectors[:, kept], np.sqrt(squares[kept])
        right = cross.T @ (vectors / singular) if wide else vectors
        scaled = right * (np.sqrt(count) / (count - 1) / singular)
        return cls(
            count,
            distance_given(samples, reference, cross, squares),
            samples.mean.astype(np.float32),
            (samples.mean - reference.mean).astype(np.float32),
            samples.variance,
            squares[kept],
            (reference.factor @ scaled).astype(np.float32),
        )

    @cached_property
    def ridges(self) -> np.ndarray:
        """The values of z. They are 1 apart in log z, so that a sum over them is the integral.

        The integrands are smooth, and such a sum is then exact to about 1e-8.
        """
        low, high = self.eigenvalues[[0, -1]] if len(self.eigenvalues) else (1, 1)
        return np.exp(np.arange(np.log(low / 1e6), np.log(high * 1e4)))

    @cached_property
    def weights(self) -> np.ndarray:
        """λ / (λ + z), with a row for each eigenvalue and a column for each ridge."""
        column = self.eigenvalues[:, None]
        return np.asarray(column / (column + self.ridges), np.float32)

    def project(self, features: np.ndarray) -> Projected:
        """Express rows of the samples' features in the eigenvectors."""
        centred = features - self.mean
        return Projected(centred, centred @ self.basis)

    def leverages(self, scores: np.ndarray) -> np.ndarray:
        """Return each sample's leverage at each ridge, given its `Projected.scores`."""
        return np.asarray(np.minimum(np.square(scores) @ self.weights, BELOW_ONE))

    def integral(self, integrand: np.ndarray) -> np.ndarray:
        """Convert changes in log det, with ridges on the last axis, to the change in 2 tr M^½."""
        return np.asarray(integrand @ np.sqrt(self.ridges) / np.pi)
