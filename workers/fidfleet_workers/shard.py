"""Turns one shard into its outputs. One process and a fleet both run this."""

import logging
import platform
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import PIL
import torch
from torch.nn import functional

from fidfleet_storage import VERSION, keys
from fidfleet_storage.errors import BadInput, Unfit
from fidfleet_storage.moments import Moments
from fidfleet_storage.outputs import encode_partial, encode_pictures
from fidfleet_storage.records.job import Work
from fidfleet_storage.records.protocol import PinnedProtocol
from fidfleet_storage.records.result import Provenance
from fidfleet_storage.records.sets import Output
from fidfleet_storage.store import Store
from fidfleet_workers import devices
from fidfleet_workers.generators.catalogue import kind_of
from fidfleet_workers.generators.sampling import Sampling
from fidfleet_workers.generators.user_code import CodePolicy
from fidfleet_workers.models import Models
from fidfleet_workers.networks.pipeline import network_batch_size, run_batches
from fidfleet_workers.protocols import protocol_of
from fidfleet_workers.sources.decode import decode
from fidfleet_workers.sources.preparation import prepare_all
from fidfleet_workers.weights import WeightsFinder

log = logging.getLogger(__name__)

THUMBNAIL_SIZE = 32
_NETWORK_OUTPUTS = {"partial": "features", "spatial": "spatial"}


@dataclass(frozen=True)
class Computed:
    """A finished shard, off the device. Storing it can overlap with computing the next."""

    shard_id: str
    arrays: dict[Output, np.ndarray]
    moments: dict[Output, Moments]
    provenance: Provenance

    def objects(self) -> Iterator[tuple[str, bytes]]:
        for output, array in self.arrays.items():
            key = keys.output(self.shard_id, output)
            if output.protocol:
                yield key, encode_partial(key, array, self.moments[output], self.provenance)
            else:
                yield key, encode_pictures(key, array)

    def store_in(self, store: Store) -> None:
        for key, data in self.objects():
            store.create(key, data)


@dataclass
class _Seen:
    resolutions: Counter[str] = field(default_factory=Counter)
    exif_rotated: int = 0
    images: list[np.ndarray] = field(default_factory=list)


class ShardRunner:
    def __init__(
        self,
        device: str | None,
        weights: WeightsFinder,
        policy: CodePolicy,
        cuda_graphs: bool = False,
    ) -> None:
        self.device = devices.open_device(device)
        self._inputs = weights.inputs
        self._models = Models(self.device, weights, policy, cuda_graphs)
        self._halvings: Counter[str] = Counter()  # by image set, after running out of memory

    def prepare(self, protocols: Sequence[PinnedProtocol]) -> None:
        """Load the networks. What fails here is this machine's fault, and not a shard's."""
        with devices.current(self.device), devices.cpu_threads():
            self._models.extractors(protocols)

    def compute(
        self,
        work: Work,
        protocols: Sequence[PinnedProtocol],
        batch_size: int | None,
        on_progress: Callable[[int], None],
    ) -> Computed:
        """`on_progress` is given the number of images done so far, and may raise to stop."""
        generator = work.images.generator
        side = max(protocol_of(pinned).size for pinned in protocols)
        network_batch = network_batch_size(self.device, batch_size, side)
        generator_batch = (batch_size or kind_of(generator.name).batch_size) if generator else 1
        while True:
            halvings = self._halvings[work.images.id]
            sizes = max(1, network_batch >> halvings), max(1, generator_batch >> halvings)
            try:
                with devices.current(self.device), devices.cpu_threads() as threads:
                    return self._compute(work, protocols, sizes, threads, on_progress)
            except (RuntimeError, MemoryError) as error:
                if not devices.is_out_of_memory(error):
                    raise
                if max(sizes) == 1:
                    del self._halvings[work.images.id]
                    raise Unfit(
                        f"{work.images.label} runs out of memory on {self.device} even one image "
                        "at a time. Use a device with more free memory."
                    ) from None
            log.warning("Out of memory at a batch size of %d; halving it", max(sizes))
            self._halvings[work.images.id] += 1
            self._models.free_extractors()  # a captured graph keeps its batch's memory

    def memory(self) -> int:
        return devices.memory_in_use(self.device)

    def close(self) -> None:
        with devices.current(self.device):
            self._models.free_generator()
            self._models.free_extractors()

    def _compute(
        self,
        work: Work,
        protocols: Sequence[PinnedProtocol],
        sizes: tuple[int, int],
        threads: int,
        on_progress: Callable[[int], None],
    ) -> Computed:
        extractors = self._models.extractors(protocols)
        record, shard, seen = work.images.generator, work.shard, _Seen()
        sampling, notes = None, ()
        if record:
            loaded = self._models.generator(record)
            sampling, notes = (
                Sampling(record, loaded, self.device),
                getattr(loaded.sample, "notes", ()),
            )
            runs = sampling.runs(range(shard.start, shard.start + shard.count), sizes[1])
        else:
            runs = self._decoded(work, threads, seen)

        def step(batch: Sequence[torch.Tensor]) -> dict[Output, torch.Tensor]:
            ids = dict.fromkeys(output.protocol for output in work.outputs if output.protocol)
            named = {protocol: extractors[protocol](batch) for protocol in ids}
            return {
                output: named[output.protocol][_NETWORK_OUTPUTS[output.kind]]
                if output.protocol
                else _thumbnails(batch)
                for output in work.outputs
                if output.kind != "images"
            }

        on_progress(0)
        watched = self._watched(runs, work, seen)
        tensors = run_batches(
            watched, shard.count, step, sizes[0], self.device, threads, on_progress
        )
        moments = {out: self._moments(t, work) for out, t in tensors.items() if out.protocol}
        arrays = {output: devices.to_host(tensor) for output, tensor in tensors.items()}
        if seen.images:
            arrays[Output("images")] = np.concatenate(seen.images)
        provenance = Provenance(
            device=devices.device_name(self.device),
            versions=_versions(),
            resolutions=dict(seen.resolutions),
            exif_rotated=seen.exif_rotated,
            float_range=sampling.float_range if sampling else None,
            noise_batch_size=sizes[1] if sampling and sampling.random.used else None,
            notes=notes,
        )
        return Computed(shard.id, arrays, moments, provenance)

    def _decoded(self, work: Work, threads: int, seen: _Seen) -> Iterator[torch.Tensor]:
        files = self._inputs.images(work.images, work.shard)
        for run in decode(files, work.images.preparation, threads):
            seen.exif_rotated += run.exif_rotated
            yield self._uploaded(run.pixels)

    def _watched(
        self, runs: Iterator[torch.Tensor], work: Work, seen: _Seen
    ) -> Iterator[torch.Tensor]:
        for run in runs:
            if work.images.generator and work.images.preparation:
                pixels = run.permute(0, 2, 3, 1).cpu().numpy()
                run = self._uploaded(prepare_all(pixels, work.images.preparation))
            seen.resolutions[f"{run.shape[3]}x{run.shape[2]}"] += len(run)
            if Output("images") in work.outputs:
                if len(seen.resolutions) > 1:
                    raise BadInput(
                        "--save-samples needs samples of one size. Add --prepare adm:SIZE."
                    )
                seen.images.append(run.permute(0, 2, 3, 1).cpu().numpy())
            yield run

    def _uploaded(self, pixels: np.ndarray) -> torch.Tensor:
        return devices.to_device(torch.from_numpy(pixels), self.device).permute(0, 3, 1, 2)

    def _moments(self, features: torch.Tensor, work: Work) -> Moments:
        if not (finite := features.isfinite().all(dim=1)).all():
            raise BadInput(
                f"Image {work.shard.start + int(finite.int().argmin())} of {work.images.label} "
                "has NaN or infinite features. Check --weights, and use --precision float32."
            )
        if self.device.type != "cuda":
            return Moments.of(features.cpu().numpy())
        centred = features.double()
        mean = centred.mean(dim=0)
        centred -= mean
        return Moments(len(centred), devices.to_host(mean), devices.to_host(centred.T @ centred))


def _thumbnails(batch: Sequence[torch.Tensor]) -> torch.Tensor:
    small = [functional.adaptive_avg_pool2d(run.float(), THUMBNAIL_SIZE) for run in batch]
    return torch.cat(small).round_().to(torch.uint8).permute(0, 2, 3, 1)


def _versions() -> dict[str, str]:
    return {
        "fidfleet": VERSION,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "pillow": PIL.__version__,
    }
