"""Turns one shard into its outputs. Local runs and fleet workers both use this."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field

import numpy as np
import torch

from fidfleet_storage.errors import BadInput, WorkerUnusable
from fidfleet_storage.formats import keys
from fidfleet_storage.moments import Moments
from fidfleet_storage.records.job import ShardWork
from fidfleet_storage.records.protocol import PinnedProtocol
from fidfleet_storage.records.result import Provenance
from fidfleet_storage.records.sets import Generator, Output, Sample
from fidfleet_storage.repositories.outputs import encode_array, encode_partial
from fidfleet_workers.generators.loading import reported_as_bad_input
from fidfleet_workers.generators.registry import kind_of
from fidfleet_workers.generators.sampling import ImageBatches, Sampling
from fidfleet_workers.generators.user_code import CodePolicy
from fidfleet_workers.networks.pipeline import network_batch_size, run_batches
from fidfleet_workers.networks.protocols import protocol_of
from fidfleet_workers.runtime import devices
from fidfleet_workers.runtime.torch_settings import TorchSettings
from fidfleet_workers.runtime.versions import versions_in_use
from fidfleet_workers.shard.earlier_samples import find_earlier
from fidfleet_workers.shard.models import Models
from fidfleet_workers.shard.sample_output import SampleOutput
from fidfleet_workers.shard.samples import list_samples
from fidfleet_workers.shard.thumbnails import thumbnails
from fidfleet_workers.sources.decode import DecodeStats, decode
from fidfleet_workers.sources.inputs import Inputs
from fidfleet_workers.sources.preparation import prepare_all

log = logging.getLogger(__name__)

_NETWORK_OUTPUTS = {"partial": "features", "spatial": "spatial"}


@dataclass(frozen=True)
class ShardResult:
    """A finished shard in host memory, so that storing it can overlap with computing the next."""

    shard_id: str
    arrays: dict[Output, np.ndarray]
    moments: dict[Output, Moments]
    provenance: Provenance

    def objects(self) -> Iterator[tuple[str, bytes]]:
        """Encode the outputs one at a time, and yield the key and bytes of each."""
        for output, array in self.arrays.items():
            key = keys.output(self.shard_id, output)
            if output.protocol:
                yield key, encode_partial(key, array, self.moments[output], self.provenance)
            else:
                yield key, encode_array(key, output, array, self.provenance)


@dataclass
class _Seen:
    """What is gathered from a shard's images on their way to the networks."""

    resolutions: Counter[str] = field(default_factory=Counter)
    stats: DecodeStats = field(default_factory=DecodeStats)
    images: list[np.ndarray] = field(default_factory=list)
    declared: dict[Output, list[torch.Tensor]] = field(default_factory=dict)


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
        side = max(protocol_of(pinned).size for pinned in protocols)
        network_batch = network_batch_size(self.device, batch_size, side)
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
            log.warning("Out of memory at a batch size of %d; halving it", max(sizes))
            self._halvings[work.images.id] += 1
            self._models.free_extractors()  # a CUDA graph holds on to its batch's memory

    def try_generator(
        self, record: Generator, count: int = 0, batch_size: int | None = None
    ) -> None:
        """Load a generator, and check its first `count` samples, which are then thrown away."""
        with self._device_context(), self._refusing_if_out_of_memory(record.name):
            sampling = Sampling(record, self._models.generator(record), self.device)
            for _ in sampling.batches(range(count), batch_size or kind_of(record.name).batch_size):
                pass
            sampling.check_stated_range()

    @contextmanager
    def _device_context(self) -> Iterator[int]:
        """Use this device and torch's default settings. Yield the number of threads to use."""
        with (
            devices.use_device(self.device),
            TorchSettings().applied(),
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
            self._models.free_generator()
            self._models.free_extractors()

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
        record, shard, seen = work.images.generator, work.shard, _Seen()
        sampling = None
        if record:
            with self._refusing_if_out_of_memory(record.name):  # no batch size would help
                sampling = Sampling(record, self._models.generator(record), self.device)
            runs = sampling.batches(range(shard.start, shard.start + shard.count), sizes[1])
        else:
            runs = self._decode(work, threads, seen)

        def step(batch: Sequence[torch.Tensor]) -> dict[Output, torch.Tensor]:
            ids = dict.fromkeys(output.protocol for output in work.outputs if output.protocol)
            named = {protocol: extractors[protocol](batch) for protocol in ids}
            return {
                output: named[output.protocol][_NETWORK_OUTPUTS[output.kind]]
                if output.protocol
                else thumbnails(batch)
                for output in work.outputs
                if output.protocol or output.kind == "thumbnails"
            }

        on_progress(0)
        with closing(runs):
            images = self._collect(runs, work, declared, seen)
            tensors = run_batches(
                images, shard.count, step, sizes[0], self.device, threads, on_progress
            )
        moments = {out: self._moments(t, work) for out, t in tensors.items() if out.protocol}
        tensors |= {output: torch.cat(parts) for output, parts in seen.declared.items()}
        arrays = {output: devices.to_host(tensor) for output, tensor in tensors.items()}
        if seen.images:
            arrays[Output("images")] = np.concatenate(seen.images)
        provenance = Provenance(
            device=devices.device_name(self.device),
            versions=versions_in_use(with_generator=record is not None),
            resolutions=dict(seen.resolutions),
            float_range=sampling.float_range if sampling else None,
            noise_batch_size=sizes[1] if sampling and sampling.random.used else None,
            notes=tuple(sampling.notes()) if sampling else (),
            far_outside=sampling.far_outside if sampling else None,
            **asdict(seen.stats),
        )
        return ShardResult(shard.id, arrays, moments, provenance)

    def _decode(self, work: ShardWork, threads: int, seen: _Seen) -> ImageBatches:
        images = work.images
        files = self._inputs.images(images, work.shard)
        with closing(decode(files, images.preparation, threads, images.value_range)) as runs:
            for run in runs:
                for stats in run.stats:
                    seen.stats += stats
                yield self._to_device(run.pixels)

    def _collect(
        self, runs: ImageBatches, work: ShardWork, declared: Sequence[SampleOutput], seen: _Seen
    ) -> Iterator[torch.Tensor]:
        """Pass the images on to the networks, adding to `seen` what needs their pixels."""
        samples = list_samples(work.images, [work.shard], self._inputs) if declared else None
        for run in runs:
            if work.images.generator and work.images.preparation:
                pixels = run.permute(0, 2, 3, 1).cpu().numpy()
                run = self._to_device(prepare_all(pixels, work.images.preparation))
            first = seen.resolutions.total()
            for output in declared:
                described = samples and samples[first : first + len(run)]
                seen.declared.setdefault(output.record, []).append(_rows_of(output, run, described))
            seen.resolutions[f"{run.shape[3]}x{run.shape[2]}"] += len(run)
            if Output("images") in work.outputs:
                if len(seen.resolutions) > 1:
                    raise BadInput(
                        "--save-samples needs samples of one size. Add --prepare adm:SIZE."
                    )
                seen.images.append(run.permute(0, 2, 3, 1).cpu().numpy())
            yield run

    def _to_device(self, pixels: np.ndarray) -> torch.Tensor:
        return devices.to_device(torch.from_numpy(pixels), self.device).permute(0, 3, 1, 2)

    def _moments(self, features: torch.Tensor, work: ShardWork) -> Moments:
        if (bad := _first_not_finite(features)) is not None:
            raise BadInput(
                f"Image {work.shard.start + bad} of {work.images.label} "
                "has NaN or infinite features. Check --weights, and use --precision float32."
            )
        if self.device.type != "cuda":
            return Moments.of(features.cpu().numpy())
        centred = features.double()
        mean = centred.mean(dim=0)
        centred -= mean
        return Moments(len(centred), devices.to_host(mean), devices.to_host(centred.T @ centred))


def _rows_of(output: SampleOutput, run: torch.Tensor, samples: list[Sample] | None) -> torch.Tensor:
    with reported_as_bad_input(f"Computing {output.name!r}", "its metric"), torch.no_grad():
        rows = output.compute(run, samples).clone()  # it may be a view of the pixels
        if rows.shape[:1] != run.shape[:1]:
            raise ValueError(f"it must return one row for each image, and gave {tuple(rows.shape)}")
    return rows


def _first_not_finite(rows: torch.Tensor) -> int | None:
    finite = rows.isfinite().all(dim=1)
    return None if finite.all() else int(finite.int().argmin())
