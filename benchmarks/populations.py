"""Populations of real features, from which the statistical benchmarks draw samples.

The reference is always CIFAR-10's 10,000 test images.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

import fidfleet
from cifar_features import features
from fidfleet.metrics.frechet import Factored, distance
from fidfleet_storage.moments import Moments

HELD_OUT = ("Imbalanced", "Degraded")
"""The populations that were not looked at while the method was tuned."""


@dataclass(frozen=True)
class Population:
    """All the samples that a generator would give. Row `i` is of class `i % classes`."""

    rows: np.ndarray
    classes: int | None

    def order(self, random: np.random.RandomState, balanced: bool) -> np.ndarray:
        """Shuffle the rows, as another seed would. With `balanced`, each keeps to its class."""
        if not balanced:
            return random.permutation(len(self.rows))
        shape = len(self.rows) // self.classes, self.classes
        return (random.rand(*shape).argsort(axis=0) * self.classes + np.arange(shape[1])).ravel()


@cache
def population(network: str, name: str) -> Population:
    if name == "A GAN's samples":
        return Population(features(network, "generated"), None)
    rows = features(network, "degraded" if name == "Degraded" else "train")
    by_class = rows.reshape(10, -1, rows.shape[1])
    if name == "Eight classes":
        by_class = by_class[:8]
    elif name == "Low diversity":  # roughly what guidance does
        by_class = 0.8 * by_class + 0.2 * by_class.mean(axis=1, keepdims=True)
    elif name == "Imbalanced":  # 25 labels, of which the first CIFAR classes take the most
        shares = (5, 5, 4, 3, 2, 2, 1, 1, 1, 1)
        parts = (each[: 1000 * share] for each, share in zip(by_class, shares, strict=True))
        by_class = np.concatenate(list(parts)).reshape(25, 1000, -1)
    elif name == "1,000 classes":
        by_class = np.array([part for each in by_class for part in _similar_groups(each, 100)])
    return Population(by_class.swapaxes(0, 1).reshape(-1, rows.shape[1]), len(by_class))


def _similar_groups(rows: np.ndarray, count: int) -> list[np.ndarray]:
    """Cut rows into equal groups of similar ones, by splitting along the main component."""
    if count == 1:
        return [rows]
    centred, direction = rows - rows.mean(axis=0), np.ones(rows.shape[1], rows.dtype)
    for _ in range(20):
        direction = centred.T @ (centred @ direction)
        direction /= np.linalg.norm(direction)
    ordered, half = rows[np.argsort(centred @ direction)], count // 2
    first, second = np.split(ordered, [len(rows) // count * half])
    return _similar_groups(first, half) + _similar_groups(second, count - half)


def fitted(rows: np.ndarray) -> Factored:
    total = Moments.of(rows[:5000])
    for start in range(5000, len(rows), 5000):
        total = total.merge(Moments.of(rows[start : start + 5000]))
    return Factored.of(total.gaussian())


@cache
def reference(network: str, width: int) -> fidfleet.FeatureSet:
    """The reference, with only its first `width` features."""
    return fidfleet.InMemoryFeatures(features(network, "test")[:, :width])


def fid(rows: np.ndarray, network: str) -> float:
    return distance(fitted(rows), reference(network, rows.shape[1]).factored).value


def inputs(
    rows: np.ndarray, network: str, classes: int | None, target: int | None
) -> fidfleet.MetricInputs:
    samples = fidfleet.InMemoryFeatures(rows, classes=classes)
    samples.factored = fitted(rows)  # quicker than merging blocks of 1,000
    return fidfleet.MetricInputs(samples, reference(network, rows.shape[1]), forecast=target)


def evaluate(metric: str, given: fidfleet.MetricInputs) -> fidfleet.MetricValue:
    return fidfleet.find_metric(metric).evaluate(given)
