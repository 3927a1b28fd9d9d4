"""The product's own path from images to stored partials, without a request or a planner."""

import shutil
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch

from fidfleet_storage.backends.local import LocalStore
from fidfleet_storage.blobs.attachments import attach_file
from fidfleet_storage.blobs.bundles import Files
from fidfleet_storage.blobs.cache import Cache
from fidfleet_storage.prefetch import prefetch_map
from fidfleet_storage.records.job import ShardWork
from fidfleet_storage.records.sets import Attachment, Generator, ImageSet, Output, Shard
from fidfleet_workers.generators.dcgan import DCGAN
from fidfleet_workers.generators.user_code import CodePolicy
from fidfleet_workers.networks.protocols import find_protocol
from fidfleet_workers.runtime.cpus import usable_cpus
from fidfleet_workers.shard.runner import ShardRunner
from fidfleet_workers.shard.writer import BackgroundWriter
from fidfleet_workers.sources.container import ReadOptions
from fidfleet_workers.sources.header_checks import HeaderChecks
from fidfleet_workers.sources.index import index_array, index_images
from fidfleet_workers.sources.inputs import Inputs
from fidfleet_workers.sources.local_shard import LocalShard

_SHARD_SIZE = 1000


def write_seeded_inception(path: Path) -> Path:
    """Write random weights of the 2015 shape, whose activations neither vanish nor explode."""
    import torchvision  # it is slow to import

    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        network = torchvision.models.inception_v3(
            num_classes=1008, aux_logits=False, init_weights=False
        )
        for layer in network.modules():
            if isinstance(layer, torch.nn.Conv2d):
                torch.nn.init.kaiming_normal_(layer.weight)
    torch.save(network.state_dict(), path)
    return path


class Rig:
    """One network on one device, whose partials go into a folder and are not read again.

    Args:
        folder: For its store, cache and generator.
        protocol: The name of the network's protocol.
        weights: Its weights, unless it needs none.
        device: Where it runs.
        precision: As in a request.
        cuda_graphs: As in the settings.

    Attributes:
        used_tf32: Whether the last features were computed in TF32.
    """

    def __init__(
        self,
        folder: Path,
        protocol: str,
        weights: Path | None,
        device: str,
        precision: str,
        cuda_graphs: bool = False,
    ) -> None:
        self._folder, self.used_tf32 = folder, False
        self._local: dict[str, Callable[[], Files]] = {}
        self._store = LocalStore(folder / "store")
        digest = self._attach(weights).sha256 if weights else None
        self._pinned = find_protocol(protocol).pin(digest, precision)
        inputs = Inputs(self._store, Cache(folder / "cache", 1 << 40), self._local)
        self._runner = ShardRunner(device, inputs, CodePolicy(), cuda_graphs)

    def close(self) -> None:
        """Unload the models."""
        self._runner.close()

    def features(self, source: Path | np.ndarray) -> np.ndarray:
        """Hash, decode and extract a folder's files, or an array's rows."""
        if isinstance(source, Path):
            index = index_images(str(source), ReadOptions(), self._folder)
        else:
            index = index_array("array", source, ReadOptions())

        def read(start: int) -> Shard:
            entries, name = index.entries[start : start + _SHARD_SIZE], uuid.uuid4().hex
            shard = self._local[name] = LocalShard(index, entries, usable_cpus())
            shard.hash(index, HeaderChecks(), hold=True)
            return Shard(name, start, len(entries), name)

        shards = prefetch_map(read, range(0, len(index.entries), _SHARD_SIZE), 1)
        return self._compute(ImageSet("", index.label, "files", ()), shards)

    def dcgan_features(self, count: int) -> np.ndarray:
        """Generate and extract the samples of a `dcgan` with seeded weights."""
        if not (path := self._folder / "dcgan.pt").exists():
            with torch.random.fork_rng([]):
                torch.manual_seed(0)
                torch.save(DCGAN().state_dict(), path)
        generator = Generator("dcgan", checkpoint=self._attach(path), value_range=(-1, 1))
        starts = range(0, count, _SHARD_SIZE)
        shards = (Shard(uuid.uuid4().hex, at, min(_SHARD_SIZE, count - at)) for at in starts)
        return self._compute(ImageSet("", "dcgan", "generated", (), generator), shards)

    def _attach(self, path: Path) -> Attachment:
        attached = attach_file(path)
        self._local[attached.record.sha256] = attached.files
        return attached.record

    def _compute(self, images: ImageSet, shards: Iterable[Shard]) -> np.ndarray:
        outputs = Output("partial", self._pinned.id), Output("thumbnails")
        writer, rows = BackgroundWriter(), []
        for shard in shards:
            work = ShardWork(images, shard, outputs, self._pinned.precision)
            result = self._runner.compute(work, [self._pinned], None, lambda done: None)
            writer.write(self._store, result.objects())
            rows.append(result.arrays[outputs[0]].copy())  # out of pinned memory
            self.used_tf32 = result.provenance.used_tf32(self._pinned.id)
        writer.wait()
        shutil.rmtree(self._folder / "store")
        return np.concatenate(rows)
