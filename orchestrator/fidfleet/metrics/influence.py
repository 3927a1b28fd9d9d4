"""How much each sample moves FID, which gives its error bar.

With sample mean m and covariance S, and a fixed reference r and R = B Bᵀ, the influence of x is

    ψ(x) = 2 (m − r)ᵀ(x − m) + (x − m)ᵀ (I − T) (x − m),    T = B (Bᵀ S B)^(−1/2) Bᵀ

and the standard error of FID is the deviation of ψ over √n.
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
    distance: Distance
    mean: np.ndarray  # (D,) of the samples
    gap: np.ndarray  # (D,) m − r
    root: np.ndarray  # (D, K), with T = root @ root.T

    @classmethod
    def between(cls, samples: Factored, reference: Factored) -> Self:
        """One eigenvalue problem gives both the distance and T."""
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
        """ψ for each row. Float32 is ample for an error bar, and twice as fast."""
        centred = features - self.mean.astype(np.float32)
        transported = centred @ self.root.astype(np.float32)
        linear = centred @ (2 * self.gap).astype(np.float32)
        psi = linear + _squared_norms(centred) - _squared_norms(transported)
        return np.asarray(psi, dtype=np.float64)


def standard_error(influence: np.ndarray) -> float:
    """The standard error of any metric, from each sample's influence on it."""
    return float(np.std(influence, ddof=1, dtype=float) / np.sqrt(len(influence)))


def is_noise(difference: ArrayLike, stderr: ArrayLike) -> np.ndarray:
    """Whether differences in FID are within their 95% intervals, or are mere rounding."""
    return np.asarray(np.abs(difference) <= Z_95 * np.asarray(stderr) + 1e-9)


def _squared_norms(rows: np.ndarray) -> np.ndarray:
    return np.asarray(np.einsum("ij,ij->i", rows, rows))
