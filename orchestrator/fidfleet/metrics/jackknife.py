"""The error bar of FID, by a jackknife that needs one pass over the samples.

A jackknife's variance counts what single samples do to a score once, but what pairs of samples do
together twice (Efron and Stein). For a good model pairs cause up to half of it, so their share is
estimated from some pairs, and subtracted. `spectrum.py` defines the symbols.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fidfleet.metrics.feature_set import FeatureSet
from fidfleet.metrics.influence import standard_error, usable_classes
from fidfleet.metrics.spectrum import BELOW_ONE, Projected, Spectrum
from fidfleet_workers.generators import streams

_MAX_TWINS = 2500
_CONTRASTS = 5000  # how many are averaged for the variance that pairs cause
_TRUST = 0.75
_OUTLIERS = 5  # so many of the largest are capped, or one near-duplicate could decide the mean


@dataclass(frozen=True, eq=False)
class Pairs:
    """Some pairs of samples. Each array has a row for each pair.

    Attributes:
        products: The dot product of the two centred samples.
        overlaps: At each ridge, the share of what one adds to det(1 + M/z) that the other adds too.
        leverages: Those of the first samples, and those of the second.
    """

    products: np.ndarray
    overlaps: np.ndarray
    leverages: tuple[np.ndarray, np.ndarray]


class Jackknife:
    """Reads the samples' features once, and works out how each of them moves FID.

    Twins are two samples that could have been drawn in each other's place: any two, or with
    balanced labels two of one class. The features of a random choice of twins are kept.

    Attributes:
        spectrum: The FID, and its eigenvalues.
        classes: The number of balanced classes, or 1.
        influence: For each sample, n − 1 times the fall in FID without it, plus a constant.
        linear: The part of that which is linear in the leverages. A forecast has it too.
        leverages: Each sample's at each ridge, or None without `keep_leverages`.
    """

    def __init__(self, spectrum: Spectrum, samples: FeatureSet, keep_leverages: bool) -> None:
        self.spectrum, n = spectrum, spectrum.count
        self.classes = usable_classes(n, samples.classes)
        twins = _choose_twins(n, self.classes)
        self._twins = Projected(
            *(np.empty((*twins.shape, width), np.float32) for width in spectrum.basis.shape)
        )
        # The covariance of one sample fewer has another divisor.
        rescale, start = (n - 1) / max(n - 2, 1), 0
        root = np.sqrt(spectrum.eigenvalues).astype(np.float32)
        linear, influence, kept = [], [], []
        for block in samples.blocks():
            projected = spectrum.project(block)
            leverages = spectrum.leverages(projected.scores)
            norms = _dots(projected.centred, projected.centred).astype(float)
            first_order = np.square(projected.scores) @ root  # the integral of ℓ, in closed form
            linear.append(
                2 * (projected.centred @ spectrum.gap)
                + (rescale * n - 1) / (n - 1) * norms
                - (n - 1) * np.sqrt(rescale) * first_order
            )
            rest = spectrum.integral(-np.log1p(-leverages.astype(float)) - leverages)
            influence.append(linear[-1] - (n - 1) * np.sqrt(rescale) * rest)
            kept += [leverages] * keep_leverages
            here = (start <= twins) & (twins < start + len(block))
            self._twins.centred[here] = projected.centred[twins[here] - start]
            self._twins.scores[here] = projected.scores[twins[here] - start]
            start += len(block)
        self.linear, self.influence = np.concatenate(linear), np.concatenate(influence)
        self.leverages = np.concatenate(kept) if kept else None
        self._twin_leverages = spectrum.leverages(self._twins.scores).astype(float)

    def standard_error(self, influence: np.ndarray) -> float:
        """Compute the standard error of FID or of its forecast, given the samples' `influence`."""
        variance = standard_error(influence, self.classes) ** 2
        return float(np.sqrt(max(variance - self._variance_from_pairs, variance / 2)))

    def pairs(self, first: int, second: int, shift: int) -> Pairs:
        """Pair member `first` (0 or 1) of all twins with member `second`, `shift` twins further.

        So `pairs(0, 1, 0)` are the twins themselves, and any other shift gives unrelated samples.
        """

        def members(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return values[first], np.roll(values[second], shift, axis=0)

        cross = np.multiply(*members(self._twins.scores)) @ self.spectrum.weights
        a, b = members(self._twin_leverages)
        overlaps = np.minimum(np.square(cross) / ((1 - a) * (1 - b)), BELOW_ONE)
        return Pairs(_dots(*members(self._twins.centred)), overlaps, (a, b))

    @cached_property
    def _variance_from_pairs(self) -> float:
        """Half the sum, over all i and j, of the squared interaction of samples i and j.

        Contrasting the four pairs between two twins removes what is due to one sample or a class.
        The estimate is far too large with no more samples than eigenvalues, so it is phased in
        between that count and twice as many. Even then it is somewhat large, hence `_TRUST`.
        """
        n, twins = self.spectrum.count, self._twins.scores.shape[1]
        trust = _TRUST * min((n - 1) / max(len(self.spectrum.eigenvalues), 1) - 1, 1)
        if trust <= 0:
            return 0.0

        def interactions(pairs: Pairs) -> np.ndarray:
            of_root = self.spectrum.integral(-np.log1p(-pairs.overlaps))
            return np.asarray(2 * pairs.products / n**2 + of_root)

        contrasts = [
            sum(
                (-1) ** (a + b) * interactions(self.pairs(a, b, shift)) for a, b in np.ndindex(2, 2)
            )
            for shift in range(1, min(twins // 2, -(-_CONTRASTS // twins)) + 1)
        ]
        squares = np.sort(np.square(contrasts), axis=None) / 4
        if len(squares) <= _OUTLIERS:
            return 0.0
        return trust * n**2 / 2 * float(squares.clip(max=squares[-_OUTLIERS]).mean())


def _choose_twins(count: int, classes: int) -> np.ndarray:
    """Choose disjoint twins at random. Return their indices, in an array of shape (2, twins)."""
    if classes == 1:  # neighbours would not do, since files may be sorted by their kind
        return streams.shuffle(0, count)[: 2 * min(count // 2, _MAX_TWINS)].reshape(2, -1)
    firsts = np.flatnonzero(np.arange(count - classes) // classes % 2 == 0)
    chosen = firsts[streams.shuffle(0, len(firsts))[:_MAX_TWINS]]
    return np.stack([chosen, chosen + classes])


def _dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray(np.einsum("ij,ij->i", a, b))
