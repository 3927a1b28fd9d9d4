"""Turns one shard into its outputs. Local runs and fleet workers both use this."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice

import torch

from fidfleet_storage.errors import WorkerUnusable
from fidfleet_storage.formats import keys
from fidfleet_storage.records.job import ShardWork
from fidfleet_storage.records.protocol import PinnedProtocol
from fidfleet_storage.records.sets import Generator, Output, Sample
from fidfleet_workers.generators.registry import kind_of
from fidfleet_workers.generators.sampling import ImageBatches, Sampling
from fidfleet_workers.generators.user_code import CodePolicy
from fidfleet_workers.networks.pipeline import network_batch_size
from fidfleet_workers.networks.protocols import protocol_of
from fidfleet_workers.runtime import devices
from fidfleet_workers.runtime.cpus import usable_cpus
from fidfleet_workers.runtime.torch_settings import TorchSettings
from fidfleet_workers.shard.earlier_samples import find_earlier
from fidfleet_workers.shard.extraction import (
    Extracted,
    Extraction,
    ShardResult,
    prepared,
    provenance_of,
)
from fidfleet_workers.shard.models import Models
from fidfleet_workers.shard.sample_output import SampleOutput
from fidfleet_workers.shard.samples import list_samples
from fidfleet_workers.sources.decode import DecodeStats, decode
from fidfleet_workers.sources.inputs import Inputs

log = logging.getLogger(__name__)


_IN_MEMORY = ""  # stands for the id of any set that `extract` is given


@dataclass(frozen=True)
class Wanted:
    """What to compute from images in memory.

    Attributes:
        protocols: Those whose networks the outputs need.
        outputs: The outputs.
        declared: The definitions of those `outputs` that metrics have declared.
        batch_size: For the networks. None gives the device's default.
    """

    protocols: Sequence[PinnedProtocol]
    outputs: Sequence[Output]
    declared: Sequence[SampleOutput] = ()
    batch_size: int | None = None

    @property
    def precision(self) -> str:
        """The precision that was asked for, which all the protocols share."""
        return self.protocols[0].precision

    def usable_keys(self, shards: Iterable[str]) -> list[tuple[str, ...]]:
        """For each output of some shards, return the keys that it may be stored under."""
        return [keys.usable_outputs(s, out, self.precision) for s in shards for out in self.outputs]


class ShardRunner:
    """Computes shards on one device, and keeps its models loaded from one shard to the next."""

    def __init__(
        self, device: str | None, inputs: Inputs, policy: CodePolicy, cuda_graphs: bool = False
    ) -> None:
        self.device, self._inputs = devices.open_device(device), inputs
        self._models = Models(self.device, inputs, policy, cuda_graphs)
        self._halvings: Counter[str] = Counter()  # by image set, after running out of memory

    def prepare(self, protocols: Sequence[PinnedProtocol]) -> None:
        """Load the networks. What fails here is this machine's fault, and not a shard's."""
        with self._device_context():
            self._models.extractors(protocols)

    def compute(
        self,
        work: ShardWork,
        protocols: Sequence[PinnedProtocol],
        batch_size: int | None,
        on_progress: Callable[[int], None],
        declared: Sequence[SampleOutput] = (),
    ) -> ShardResult:
        """Compute a shard's outputs. If memory runs out, halve the batch size and start again.

        Args:
            work: The shard, and which of its outputs to compute.
            protocols: All those of the job, so that their networks stay loaded together.
            batch_size: For the generator and the networks. None gives each its own default.
            on_progress: Given the number of images done so far. It may raise to stop the shard.
            declared: The definitions of any outputs in `work` that metrics have declared.
        """
        generator = work.images.generator
        network_batch = self._network_batch_size(protocols, batch_size)
        generator_batch = (batch_size or kind_of(generator.name).batch_size) if generator else 1
        earlier = find_earlier(self._inputs.store, work, protocols)
        wanted = earlier.add_check_output(work) if earlier else work
        needed = [output for output in declared if output.record in wanted.outputs]
        while True:
            halvings = self._halvings[work.images.id]
            sizes = max(1, network_batch >> halvings), max(1, generator_batch >> halvings)
            used = sizes[0], earlier.batch_size if earlier else sizes[1]
            try:
                with self._device_context() as threads:
                    computed = self._compute(wanted, protocols, needed, used, threads, on_progress)
                if earlier:
                    earlier.check(work, computed.arrays)
                return computed
            except (RuntimeError, MemoryError) as error:
                if not devices.is_out_of_memory(error):
                    raise
            if generator is None and self._models.holds_generator:
                with devices.use_device(self.device):
                    self._models.free_generator()  # it is left from an earlier job
                continue
            if max(sizes) == 1:
                del self._halvings[work.images.id]
                least = f"{earlier.batch_size} samples" if earlier else "one image"
                raise WorkerUnusable(
                    f"{work.images.label} runs out of memory on {self.device} even {least} "
                    "at a time. Use a device with more free memory."
                )
            self._halve(work.images.id, max(sizes))

    def extract(
        self, runs: Sequence[torch.Tensor], wanted: Wanted, samples: Sequence[Sample] | None = None
    ) -> Extracted:
        """Compute the outputs of images that are in memory, halving the batch if memory runs out.

        Args:
            runs: The images, as (N, 3, H, W) uint8 tensors on this runner's device.
            wanted: What to compute, and with which networks.
            samples: The images' names and labels, if declared outputs may read them.
        """
        largest = self._network_batch_size(wanted.protocols, wanted.batch_size)
        while True:
            size = max(1, largest >> self._halvings[_IN_MEMORY])
            try:
                with self._device_context() as threads:
                    extractors = self._models.extractors(wanted.protocols)
                    extraction = Extraction(
                        wanted.outputs, wanted.declared, extractors, self.device, threads, size
                    )
                    return extraction.run(runs, sum(map(len, runs)), samples, lambda done: None)
            except (RuntimeError, MemoryError) as error:
                if size == 1 or not devices.is_out_of_memory(error):
                    raise
            self._halve(_IN_MEMORY, size)

    def try_generator(
        self, record: Generator, count: int = 0, batch_size: int | None = None
    ) -> None:
        """Load a generator, and check its first `count` samples, which are then thrown away."""
        with self._device_context(), self._refusing_if_out_of_memory(record.name):
            sampling = Sampling(record, self._models.generator(record), self.device)
            for _ in sampling.batches(range(count), batch_size or kind_of(record.name).batch_size):
                pass
            sampling.check_stated_range()

    def _network_batch_size(self, protocols: Sequence[PinnedProtocol], given: int | None) -> int:
        side = max(protocol_of(pinned).size for pinned in protocols)
        return network_batch_size(self.device, given, side)

    def _halve(self, set_id: str, size: int) -> None:
        log.warning("Out of memory at a batch size of %d; halving it", size)
        self._halvings[set_id] += 1
        self._models.free_extractors()  # a CUDA graph holds on to its batch's memory

    @contextmanager
    def _device_context(self) -> Iterator[int]:
        """Use this device and torch's default settings. Yield the number of threads to use."""
        with (
            devices.use_device(self.device),
            TorchSettings().applied(),
            torch.autocast(self.device.type, enabled=False),
            devices.limit_torch_threads() as threads,
        ):
            yield threads

    @contextmanager
    def _refusing_if_out_of_memory(self, model: str) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not devices.is_out_of_memory(error):
                raise
            raise WorkerUnusable(
                f"{model} runs out of memory on {self.device}. Use a device with more free memory."
            ) from None

    def memory(self) -> int:
        """Return the bytes of memory in use on the device."""
        return devices.memory_in_use(self.device)

    def close(self) -> None:
        """Unload the models and free their memory."""
        with devices.use_device(self.device):
            self._models.free_all()

    def _compute(
        self,
        work: ShardWork,
        protocols: Sequence[PinnedProtocol],
        declared: Sequence[SampleOutput],
        sizes: tuple[int, int],
        threads: int,
        on_progress: Callable[[int], None],
    ) -> ShardResult:
        """Make one attempt. `sizes` are the batch sizes of the networks and of the generator."""
        extractors = self._models.extractors(protocols)
        extraction = Extraction(work.outputs, declared, extractors, self.device, threads, sizes[0])
        images, shard, stats, sampling = work.images, work.shard, DecodeStats(), None
        if record := images.generator:
            with self._refusing_if_out_of_memory(record.name):  # no batch size would help
                sampling = Sampling(record, self._models.generator(record), self.device)
            runs = sampling.batches(shard.indices, sizes[1])
        else:
            runs = self._decode(work, stats)
        samples = list_samples(images, [work.whole or shard], self._inputs) if declared else None
        samples = samples and samples[_rows(work)]
        done = 0

        def advance(count: int) -> None:
            nonlocal done
            on_progress(done := count)

        def generated() -> Iterator[torch.Tensor]:
            for run in runs:
                on_progress(done)  # a slow model may take many minutes to fill a network's batch
                yield prepared(run, images.preparation)

        on_progress(0)
        # With files this thread only copies, and torch's idle threads would spin on the cores that
        # decode.
        with closing(runs), devices.limit_torch_threads(threads if record else 1):
            extracted = extraction.run(
                generated() if record else runs, shard.count, samples, advance
            )
            provenance = provenance_of(self.device, stats, sampling)
            return ShardResult.of(images.label, shard, extracted, provenance)

    def _decode(self, work: ShardWork, total: DecodeStats) -> ImageBatches:
        """Decode and prepare a shard's files, adding what the decoder notices to `total`."""
        images = work.images
        rows = _rows(work)
        files = islice(self._inputs.images(images, work.whole or work.shard), rows.start, rows.stop)
        with closing(decode(files, images.preparation, usable_cpus(), images.value_range)) as runs:
            for run in runs:
                total += run.stats
                pixels = devices.to_device(torch.from_numpy(run.pixels), self.device)
                yield pixels.permute(0, 3, 1, 2)


def _rows(work: ShardWork) -> slice:
    """Where the images of a part lie within its whole shard."""
    if work.whole is None:
        return slice(None)
    first = work.shard.start - work.whole.start
    return slice(first, first + work.shard.count)
