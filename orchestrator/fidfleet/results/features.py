"""What the store holds about a job's two sets, read in a stream."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal, Self

import numpy as np

from fidfleet.metrics.extrapolation import fid_by_count
from fidfleet.metrics.frechet import Factored
from fidfleet.metrics.influence import Influence
from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import BadInput, Damaged, Missing
from fidfleet_storage.moments import Gaussian, Moments
from fidfleet_storage.prefetch import prefetch_map
from fidfleet_storage.records.job import Job
from fidfleet_storage.records.protocol import PinnedProtocol
from fidfleet_storage.records.result import Provenance
from fidfleet_storage.records.sets import ImageSet, Output
from fidfleet_storage.repositories.factors import factor_key, read_factor, write_factor
from fidfleet_storage.repositories.outputs import StoredOutput, read_output
from fidfleet_storage.repositories.statistics import read_statistics
from fidfleet_workers.networks.weights import WeightsFinder

if TYPE_CHECKING:
    from fidfleet.metrics.copies import Copies

FeatureKind = Literal["partial", "spatial"]

_AHEAD = 2


@dataclass
class StoredSet:
    """One set under one protocol. Methods raise `Missing` if an output is lost."""

    store: Store
    images: ImageSet
    protocol: PinnedProtocol
    keeps_factor: bool = False  # worth it for a set that many jobs use
    provenances: list[Provenance] = field(default_factory=list)  # filled by `factored`
    spatial_provenances: list[Provenance] = field(default_factory=list)  # if sFID has read them

    def stream(self, output: Output) -> Iterator[StoredOutput]:
        """Exactly the planned shards, in order, with a few being fetched ahead."""
        shards = self.images.shards
        for stored in prefetch_map(lambda s: read_output(self.store, s.id, output), shards, _AHEAD):
            with closing(stored.file):
                yield stored

    def blocks(self) -> Iterator[np.ndarray]:
        """Each shard's (N, D) float32 features."""
        return (stored.features for stored in self.stream(Output("partial", self.protocol.id)))

    def gaussian(self, kind: FeatureKind = "partial") -> Gaussian:
        if self.images.statistics:
            try:
                return read_statistics(self.store, self.images.statistics.id, kind)
            except (Missing, Damaged) as error:
                raise BadInput(
                    f"{error} Import the statistics of {self.images.label} again."
                ) from error
        total: Moments | None = None
        provenances = self.provenances if kind == "partial" else self.spatial_provenances
        provenances.clear()
        for stored in self.stream(Output(kind, self.protocol.id)):
            total = total.merge(stored.moments) if total else stored.moments
            provenances.append(stored.provenance)
        assert total is not None
        return total.gaussian()

    @cached_property
    def factored(self) -> Factored:
        if not self.keeps_factor:
            return Factored.of(self.gaussian())
        key = factor_key(self.images, self.protocol.id)
        try:
            mean, factor, self.provenances = read_factor(self.store, key)
        except Missing:
            factored = Factored.of(self.gaussian())
            write_factor(self.store, key, factored.mean, factored.factor, self.provenances)
            return factored
        return Factored(mean, factor)

    @cached_property
    def thumbnails(self) -> np.ndarray:
        """(N, 32, 32, 3) uint8."""
        return np.concatenate([stored.pictures for stored in self.stream(Output("thumbnails"))])

    @cached_property
    def features(self) -> np.ndarray:
        """All of them at once, for the metrics that compare samples with each other."""
        features, start = np.empty((0, 0), np.float32), 0
        for block in self.blocks():
            if not start:
                features = np.empty((self.images.count, block.shape[1]), np.float32)
            features[start : start + len(block)] = block
            start += len(block)
        return features


@dataclass(frozen=True)
class MetricInputs:
    samples: StoredSet
    reference: StoredSet
    weights: WeightsFinder
    device: str | None

    @classmethod
    def of(
        cls, job: Job, protocol: PinnedProtocol, weights: WeightsFinder, device: str | None
    ) -> Self:
        store = weights.inputs.store
        reference = StoredSet(store, job.reference, protocol, keeps_factor=True)
        return cls(StoredSet(store, job.samples, protocol), reference, weights, device)

    @cached_property
    def influence(self) -> Influence:
        widths = len(self.samples.factored.mean), len(self.reference.factored.mean)
        if widths[0] != widths[1]:
            raise BadInput(
                f"{self.reference.images.label} has statistics of {widths[1]} features, and these "
                f"weights give {widths[0]}. Use the weights that made the statistics."
            )
        return Influence.between(self.samples.factored, self.reference.factored)

    @cached_property
    def psi(self) -> np.ndarray:
        """Each sample's influence on FID, in order."""
        return np.concatenate([self.influence.of(block) for block in self.samples.blocks()])

    @cached_property
    def curve(self) -> dict[int, float]:
        """FID by sample count."""
        return fid_by_count(self.samples.features, self.reference.factored)

    @cached_property
    def copies(self) -> "Copies":
        from fidfleet.metrics.copies import find_copies  # torch is slow to import

        return find_copies(self.samples.thumbnails, self.reference.thumbnails, self.device)
