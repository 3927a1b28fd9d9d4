"""A job's feature sets, streamed from the store."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property, partial

import numpy as np

from fidfleet.metrics.feature_set import FeatureSet, Layer, PerSample
from fidfleet.metrics.frechet import Factored
from fidfleet.metrics.metric import MetricInputs
from fidfleet.results.row_spool import RowSpool
from fidfleet_storage.errors import BadInput, Damaged, Missing, WorkerUnusable
from fidfleet_storage.moments import Gaussian, PackedMoments, total_moments
from fidfleet_storage.prefetch import prefetch_map
from fidfleet_storage.records.protocol import PinnedProtocol
from fidfleet_storage.records.result import Provenance
from fidfleet_storage.records.sets import ImageSet, Output, OutputKind, Sample, Shard
from fidfleet_storage.repositories.factors import factor_keys, read_factor, write_factor
from fidfleet_storage.repositories.outputs import StoredOutput, read_output
from fidfleet_storage.repositories.statistics import read_statistics
from fidfleet_workers.networks.weights import find_weights
from fidfleet_workers.shard.sample_output import SampleOutput
from fidfleet_workers.shard.samples import list_samples
from fidfleet_workers.sources.inputs import Inputs

_PREFETCH = 3
_KINDS: dict[Layer, OutputKind] = {"features": "partial", "spatial": "spatial"}  # as stored


def output_record(of: PerSample, protocol: PinnedProtocol) -> Output:
    """Return the stored output that holds the data `of`. Only features depend on `protocol`."""
    if isinstance(of, SampleOutput):
        return of.record
    return Output(of) if of == "thumbnails" else Output(_KINDS[of], protocol.id)


class StoredFeatures(FeatureSet):
    """The stored features of one set under one protocol.

    Its methods raise `Missing` if a shard's output has been lost.

    Args:
        inputs: Provides the store, and the set's prompts.
        images: The set, as it was planned.
        protocol: The protocol whose features to read.
        is_reference: Whether to cache the factored covariance in the store, which pays off for a
            reference because many jobs share it.

    Attributes:
        planned: If set, the outputs that the job computed. Reading any other raises `BadInput`.
        provenances: By layer, the provenance of each shard. Filled in when a Gaussian is read.
        keeps_rows: Whether merging the moments also keeps the features on this machine, for the
            metrics that go on to read them.
        used_tf32: Whether anything that has been read so far was computed in TF32.
    """

    def __init__(
        self, inputs: Inputs, images: ImageSet, protocol: PinnedProtocol, is_reference: bool = False
    ) -> None:
        self.inputs, self.images, self.protocol = inputs, images, protocol
        self.label, self.count = images.label, images.count
        self.is_statistics, self._is_reference = images.statistics is not None, is_reference
        self.classes = images.generator.balanced_classes if images.generator else None
        self.provenances: dict[Layer, list[Provenance]] = {"features": []}
        self.planned: Sequence[Output] | None = None
        self.keeps_rows = not is_reference
        self._spool: RowSpool | None = None
        self.used_tf32 = bool(images.statistics and images.statistics.protocol.precision == "tf32")

    def stream(self, output: Output) -> Iterator[StoredOutput]:
        """Yield one output of each planned shard, in order, prefetching the next few."""
        if self.planned is not None and output not in self.planned:
            raise BadInput(
                f"A metric reads more of {self.label} than it declares. List that in its "
                "`outputs`, and for the reference set needs_reference_images=True."
            )

        def read(shard: Shard) -> StoredOutput:
            return read_output(self.inputs.store, shard.id, output, self.protocol.precision)

        for stored in prefetch_map(read, self.images.shards, _PREFETCH):
            with closing(stored.file):
                if output.protocol:
                    self.used_tf32 |= stored.provenance.used_tf32(output.protocol)
                yield stored

    def blocks(self, of: PerSample = "features") -> Iterator[np.ndarray]:
        if of == "features" and self._spool and self._spool.count == self.count:
            return self._spool.blocks()
        return (stored.rows for stored in self.stream(output_record(of, self.protocol)))

    @cached_property
    def samples(self) -> Sequence[Sample]:
        if samples := list_samples(self.images, self.images.shards, self.inputs):
            return samples
        raise BadInput(
            f"A metric reads the names in {self.label}, which were not recorded. Only the set "
            "that is being scored has names, and only for a metric that sets needs_names=True."
        )

    def gaussian(self, layer: Layer = "features") -> Gaussian:
        """Return the imported statistics, or else merge the moments of the set's shards."""
        if self.images.statistics:
            try:
                return read_statistics(self.inputs.store, self.images.statistics.id, _KINDS[layer])
            except (Missing, Damaged) as error:
                raise BadInput(f"{error} Import the statistics of {self.label} again.") from error
        self.provenances[layer], spool = [], None
        if layer == "features" and self.keeps_rows:
            spool = self._spool = RowSpool(self.inputs.cache.writable_root)

        def pieces() -> Iterator[PackedMoments | np.ndarray]:
            for stored in self.stream(output_record(layer, self.protocol)):
                self.provenances[layer].append(stored.provenance)
                if spool:
                    spool.add(stored.rows)
                yield stored.packed if stored.has_scatter else stored.rows

        return total_moments(pieces()).gaussian()

    @cached_property
    def factored(self) -> Factored:
        if not self._is_reference:
            return Factored.of(self.gaussian())
        store, (exact, rounded) = self.inputs.store, factor_keys(self.images, self.protocol.id)
        for key in (exact, rounded) if self.protocol.precision == "auto" else (exact,):
            with suppress(Missing):
                mean, factor, self.provenances["features"] = read_factor(store, key)
                self.used_tf32 |= key == rounded
                return Factored(mean, factor)
        factored, key = Factored.of(self.gaussian()), rounded if self.used_tf32 else exact
        with suppress(WorkerUnusable):  # it is only a cache, and the store may be read-only
            write_factor(store, key, factored.mean, factored.factor, self.provenances["features"])
        return factored


def metric_inputs(
    samples: StoredFeatures, reference: StoredFeatures, device: str | None, forecast: int | None
) -> MetricInputs:
    """Bundle two stored sets as the input of metrics. Nothing is read until a metric asks."""
    weights = partial(find_weights, samples.protocol, samples.inputs)
    return MetricInputs(samples, reference, device, weights, forecast)
