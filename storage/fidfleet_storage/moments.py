"""Means and covariances that can be computed in pieces and merged."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any, Self

import numpy as np

_BLOCK_ROWS = 2000  # enough that the cost of each (D, D) matrix is small beside that of the rows


@dataclass(frozen=True, eq=False)
class Gaussian:
    """A multivariate normal distribution over D features.

    Attributes:
        mean: (D,) float64.
        covariance: (D, D) float64.
    """

    mean: np.ndarray
    covariance: np.ndarray


def is_covariance(matrix: np.ndarray) -> bool:
    """Check that a matrix is finite, symmetric and positive semi-definite.

    The tolerance allows for float32 rounding.
    """
    if not np.isfinite(matrix).all():
        return False
    margin = 1e-5 * abs(np.trace(matrix)) + np.finfo(np.float64).tiny
    try:
        np.linalg.cholesky(matrix + margin * np.eye(len(matrix)))
    except np.linalg.LinAlgError:
        return False
    return bool(np.abs(matrix - matrix.T).max() <= margin)


@dataclass(frozen=True, eq=False)
class Moments:
    """The count, mean and scatter matrix of a set of feature vectors.

    `of(a).merge(of(b))` equals `of(a and b together)`, and the order affects only rounding.
    Centring keeps the covariance accurate where the mean is far larger than the standard deviation.

    Attributes:
        count: The number of vectors.
        mean: (D,) float64.
        scatter: (D, D) float64, the sum of outer products about the mean.
    """

    count: int
    mean: np.ndarray
    scatter: np.ndarray

    @classmethod
    def of(cls, features: np.ndarray) -> Self:
        """Compute the moments of an (N, D) array, N ≥ 1."""
        centred = features.astype(np.float64)
        mean = centred.mean(axis=0)
        centred -= mean
        return cls(len(centred), mean, centred.T @ centred)

    def merge(self, other: Self) -> Self:
        """Return the moments of both sets of vectors together."""
        count = self.count + other.count
        gap = other.mean - self.mean
        # Each scatter is about its own mean, so the distance between the means adds to it.
        scaled_gap = gap * np.sqrt(self.count * other.count / count)
        scatter = np.outer(scaled_gap, scaled_gap)
        scatter += self.scatter
        scatter += other.scatter
        return type(self)(count, self.mean + gap * (other.count / count), scatter)

    def gaussian(self) -> Gaussian:
        """Fit a Gaussian, with the unbiased covariance. It needs a count of two or more."""
        return Gaussian(self.mean, self.scatter / (self.count - 1))


@dataclass(frozen=True, eq=False)
class PackedMoments:
    """`Moments` as they are stored.

    Attributes:
        triangle: The lower triangle of the scatter, row after row.
    """

    count: int
    mean: np.ndarray
    triangle: np.ndarray


def total_moments(pieces: Iterable[PackedMoments | np.ndarray]) -> Moments:
    """Merge the pieces of a set, each given as its moments or as its (N, D) rows.

    Rows are summed in blocks over several pieces, so many small pieces cost no more than a few.
    Triangles are added up in the same way before they are unpacked.
    """

    def summed() -> Iterator[Moments]:
        block: list[np.ndarray] = []
        counts, means, triangle = list[int](), list[np.ndarray](), np.float64(0)
        for piece in pieces:
            if isinstance(piece, PackedMoments):
                counts.append(piece.count)
                means.append(piece.mean)
                triangle += piece.triangle
            else:
                block.append(piece)
            if sum(map(len, block)) >= _BLOCK_ROWS:
                yield Moments.of(np.concatenate(block))
                block.clear()
            if len(counts) == _BLOCK_ROWS:
                yield _unpacked(counts, means, triangle)
                counts, means, triangle = [], [], np.float64(0)
        if block:
            yield Moments.of(np.concatenate(block))
        if counts:
            yield _unpacked(counts, means, triangle)

    return reduce(Moments.merge, summed())


def _unpacked(counts: list[int], means: list[np.ndarray], triangle: Any) -> Moments:
    """Merge some pieces, given the sum of their triangles. It generalises `Moments.merge`."""
    mean = np.average(means, axis=0, weights=counts)
    scaled_gaps = (np.array(means) - mean) * np.sqrt(counts)[:, None]
    scatter = np.empty((len(mean), len(mean)))
    for i in range(len(mean)):
        start = i * (i + 1) // 2
        scatter[i, : i + 1] = scatter[: i + 1, i] = triangle[start : start + i + 1]
    scatter += scaled_gaps.T @ scaled_gaps
    return Moments(sum(counts), mean, scatter)
