"""The influence function of FID: how much each sample moves it, which gives its error bar.

With sample mean m and covariance S, and a fixed reference r and R = B Bᵀ, the influence of x is

    ψ(x) = 2 (m − r)ᵀ(x − m) + (x − m)ᵀ (I − T) (x − m),    T = B (Bᵀ S B)^(−1/2) Bᵀ

and the standard error of FID is the standard deviation of ψ divided by √n.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy
from numpy.typing import ArrayLike

from fidfleet.metrics.frechet import Distance, Factored, distance_given

Z_95 = 1.959964


@dataclass(frozen=True, eq=False)
class Influence:
    """The FID between two sets, and the terms of its influence function ψ.

    Attributes:
        distance: The FID.
        mean: The samples' mean m, of shape (D,).
        gap: m − r, of shape (D,).
        root: A (D, K) matrix such that T = root @ root.T.
    """

    distance: Distance
    mean: np.ndarray
    gap: np.ndarray
    root: np.ndarray

    @classmethod
    def between(cls, samples: Factored, reference: Factored) -> Self:
        """Compute the distance and T together, from one eigendecomposition."""
        cross = samples.factor.T @ reference.factor
        wide = len(cross) < cross.shape[1]
        gram = cross @ cross.T if wide else cross.T @ cross
        squares, vectors = scipy.linalg.eigh(gram, driver="evd", check_finite=False)
        # Directions in which either set has no variance are left out of the inverse.
        kept = squares > squares.max(initial=0) * len(squares) * np.finfo(np.float64).eps
        vectors, singular = vectors[:, kept], np.sqrt(squares[kept])
        right = cross.T @ (vectors / singular) if wide else vectors
        return cls(
            distance_given(samples, reference, cross, squares),
            samples.mean,
            samples.mean - reference.mean,
            reference.factor @ (right / np.sqrt(singular)),
        )

    def of(self, features: np.ndarray) -> np.ndarray:
        """Compute ψ for each row. Float32 is ample for an error bar, and twice as fast."""
        centred = features - self.mean.astype(np.float32)
        transported = centred @ self.root.astype(np.float32)
        linear = centred @ (2 * self.gap).astype(np.float32)
        psi = linear + _squared_norms(centred) - _squared_norms(transported)
        return np.asarray(psi, dtype=np.float64)


def standard_error(influence: np.ndarray) -> float:
    """Compute the standard error of any metric from each sample's influence on it."""
    return float(np.std(influence, ddof=1, dtype=float) / np.sqrt(len(influence)))


def is_noise(difference: ArrayLike, stderr: ArrayLike) -> np.ndarray:
    """Whether each difference is within its 95% interval of zero, or is mere rounding."""
    return np.asarray(np.abs(difference) <= Z_95 * np.asarray(stderr) + 1e-9)


def _squared_norms(rows: np.ndarray) -> np.ndarray:
    return np.asarray(np.einsum("ij,ij->i", rows, rows))
