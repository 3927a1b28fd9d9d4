"""The interface through which a metric reads one set of images, and an in-memory version."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, reduce
from typing import Literal

import numpy as np

from fidfleet.metrics.frechet import Factored
from fidfleet_storage.errors import BadInput
from fidfleet_storage.moments import Gaussian, Moments
from fidfleet_storage.records.sets import Sample
from fidfleet_workers.shard.sample_output import SampleOutput

Layer = Literal["features", "spatial"]
"""A layer of the network: "features" is the protocol's usual features, and "spatial" is sFID's."""

PerSample = Layer | Literal["thumbnails"] | SampleOutput
"""Anything that has a row for each image. Thumbnails are (32, 32, 3) uint8."""


class FeatureSet(ABC):
    """The features of a set of images under one protocol, in the store or in memory.

    Attributes:
        label: What messages call the set.
        count: The number of images.
        is_statistics: True if `gaussian` gives imported statistics. The set may have no images.
        classes: Set if a generator had balanced labels, so that sample `i` is of class
            `i % classes`. Error bars and forecasts allow for that.
    """

    label: str
    count: int
    is_statistics = False
    classes: int | None = None

    @abstractmethod
    def blocks(self, of: PerSample = "features") -> Iterator[np.ndarray]:
        """Stream the (N, D) float32 features in order, a block of rows at a time.

        Args:
            of: Another per-sample output to stream instead, which the metric must have declared.
        """

    @property
    @abstractmethod
    def samples(self) -> Sequence[Sample]:
        """Each image's index, name, label and caption. The metric must set `needs_names`."""

    def blocks_where(self, mask: np.ndarray) -> Iterator[np.ndarray]:
        """Stream the features of some of the images.

        Args:
            mask: For each image, whether to include it.
        """
        for block in self.blocks():
            chosen, mask = np.split(mask, [len(block)])
            yield block[chosen]

    def rows(self, of: PerSample) -> np.ndarray:
        """Load all the rows of one per-sample output into one array.

        Args:
            of: An output that the metric has declared.
        """
        rows, start = np.empty(0), 0
        for block in self.blocks(of):  # np.concatenate would need twice the memory
            if not start:
                rows = np.empty((self.count, *block.shape[1:]), block.dtype)
            rows[start : start + len(block)] = block
            start += len(block)
        return rows

    @cached_property
    def features(self) -> np.ndarray:
        """All the features, as one (count, D) float32 array."""
        return self.rows("features")

    def gaussian(self, layer: Layer = "features") -> Gaussian:
        """Return the `mean` and unbiased `covariance` of the features, in float64.

        Args:
            layer: "spatial" for the features of sFID.
        """
        return reduce(Moments.merge, map(Moments.of, self.blocks(layer))).gaussian()

    @cached_property
    def factored(self) -> Factored:
        """The same Gaussian with its covariance factored, as the Fréchet distance needs it."""
        return Factored.of(self.gaussian())


class InMemoryFeatures(FeatureSet):
    """A feature set made of arrays, to run or test a metric without a store.

    Args:
        features: One row for each image.
        outputs: Any further per-sample outputs that the metric declares.
        samples: The name, label and caption of each image, if the metric reads them.
        label: What messages call the set.
        classes: The number of balanced labels, if row `i` is of class `i % classes` by design.
    """

    def __init__(
        self,
        features: np.ndarray,
        outputs: Mapping[PerSample, np.ndarray] | None = None,
        samples: Sequence[Sample] | None = None,
        label: str = "the features",
        classes: int | None = None,
    ) -> None:
        self.classes = classes
        self._arrays = {"features": np.asarray(features, np.float32), **(outputs or {})}
        self._samples, self.label, self.count = samples, label, len(features)
        self.features = np.require(self._arrays["features"], None, ("C", "W"))  # as torch needs

    def blocks(self, of: PerSample = "features") -> Iterator[np.ndarray]:
        if of not in self._arrays or len(self._arrays[of]) != self.count:
            raise BadInput(f"Give `outputs` {self.count} rows of {getattr(of, 'name', of)!r}.")
        return iter(np.split(self._arrays[of], range(1000, self.count, 1000)))

    @property
    def samples(self) -> Sequence[Sample]:
        if self._samples is None or len(self._samples) != self.count:
            raise BadInput(f"This metric reads names. Give `samples` {self.count} of them.")
        return self._samples
