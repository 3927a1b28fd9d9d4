"""Cuts images into shards as they arrive, and stores each shard's outputs."""

import uuid
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import torch

from fidfleet_storage.backends.store import Store
from fidfleet_storage.digest import make_id
from fidfleet_storage.errors import FidfleetError
from fidfleet_storage.records.sets import Preparation, Sample, Shard
from fidfleet_workers.generators.sampling import Sampling
from fidfleet_workers.live.fingerprints import fingerprints
from fidfleet_workers.runtime import devices
from fidfleet_workers.shard.extraction import Extracted, ShardResult, prepared, provenance_of
from fidfleet_workers.shard.runner import ShardRunner, Wanted
from fidfleet_workers.shard.writer import BackgroundWriter
from fidfleet_workers.sources import limits
from fidfleet_workers.sources.decode import DecodeStats

_BUFFER_IMAGES = 125  # fills the network's batch on a GPU, and every core on a CPU
_BUFFER_BYTES = 256 << 20


@dataclass(frozen=True)
class LiveShard:
    """A stored shard of a live set, whose position in the whole set is not known yet.

    Attributes:
        id: The shard's id.
        fingerprints: One for each image.
        samples: Each image's name and label, if a metric reads them.
    """

    id: str
    fingerprints: np.ndarray
    samples: list[Sample]


@dataclass
class _OpenShard:
    """The shard that is being filled. Its last images may not have been extracted yet."""

    count: int = 0
    extracted: list[Extracted] = field(default_factory=list)
    waiting: list[torch.Tensor] = field(default_factory=list)
    fingerprints: list[torch.Tensor] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    stats: DecodeStats = field(default_factory=DecodeStats)


class ShardCollector:
    """Extracts the images that it is given, and keeps no more of their pixels than one buffer.

    Args:
        label: The set's name in messages.
        runner: Runs the networks.
        wanted: What to compute from each image. With no outputs, the images are only hashed.
        store: Where the shards go.
        preparation: The crop and resize to apply first, if any.
        shard_size: The number of images at which a shard ends. None leaves that to `end_shard`.
        by_content: Give shards ids that depend on their pixels, so that a reference is stored only
            once. Otherwise every shard gets a new id.

    Attributes:
        shards: The finished shards, in order.
        count: The number of images so far.
        repeats: The number that were left out since the last call of `skip`.
    """

    def __init__(
        self,
        label: str,
        runner: ShardRunner,
        wanted: Wanted,
        store: Store,
        preparation: Preparation | None,
        shard_size: int | None,
        by_content: bool,
    ) -> None:
        self._label, self._runner, self._wanted, self._store = label, runner, wanted, store
        self._preparation, self._shard_size = preparation, shard_size
        self._by_content = by_content
        self._open, self._writer = _OpenShard(), BackgroundWriter()
        self.shards: list[LiveShard] = []
        self.count = self.repeats = 0
        self._skipped = np.empty(0, np.int64)

    def skip(self, known: np.ndarray) -> None:
        """From now on, leave out any image with a `known` fingerprint, or one collected so far."""
        held = [each.cpu().numpy() for each in self._open.fingerprints]
        earlier = [shard.fingerprints for shard in self.shards]
        self._skipped, self.repeats = np.unique(np.concatenate([known, *earlier, *held])), 0

    def add(
        self, images: torch.Tensor, samples: list[Sample], stats: DecodeStats | None = None
    ) -> None:
        """Take (N, 3, H, W) uint8 images, which the caller must not change afterwards.

        `samples` describes them if a metric reads names, and `stats` comes from decoding them.
        """
        limits.check_count(self._label, self.count + len(images))
        self._open.stats += stats or DecodeStats()
        while len(images):
            shard = self._open
            room = min(_BUFFER_IMAGES, (self._shard_size or limits.MAX_IMAGES) - shard.count)
            run, images = prepared(images[:room], self._preparation), images[room:]
            run = devices.to_device(run, self._runner.device)
            prints = fingerprints(run)
            if len(self._skipped):
                found = prints.cpu().numpy()
                nearest = self._skipped.take(self._skipped.searchsorted(found), mode="clip")
                is_new = torch.from_numpy(nearest != found)
                run, prints = run[is_new], prints[is_new]
                self.repeats += len(found) - len(run)
                if not len(run):
                    continue
            shard.waiting += [run] if self._wanted.outputs else []
            shard.fingerprints.append(prints)
            shard.samples += samples[:room]
            shard.count, self.count = shard.count + len(run), self.count + len(run)
            samples = samples[room:]
            if shard.count == self._shard_size:
                self.end_shard()
            elif (
                sum(map(len, shard.waiting)) >= _BUFFER_IMAGES
                or sum(map(torch.numel, shard.waiting)) > _BUFFER_BYTES
            ):
                self._extract()

    def end_shard(self, sampling: Sampling | None = None) -> None:
        """Start storing the open shard, if it has images. A generator passes its `sampling`."""
        shard = self._open
        if not shard.count:
            return
        prints = devices.to_host(torch.cat(shard.fingerprints)).copy()
        shard_id = make_id("live", prints.tolist()) if self._by_content else uuid.uuid4().hex
        if self._wanted.outputs:
            self._extract()
            record = Shard(shard_id, self.count - shard.count, shard.count)
            provenance = provenance_of(self._runner.device, shard.stats, sampling)
            result = ShardResult.of(
                self._label, record, Extracted.join(shard.extracted), provenance
            )
            self._writer.write(self._store, result.objects())
        self.shards.append(LiveShard(shard_id, prints, shard.samples))
        self._open = _OpenShard()

    def flush(self) -> None:
        """End the open shard, and return once every shard is in the store."""
        self.end_shard()
        self._writer.wait()

    def abandon(self) -> None:
        """Wait for any shard that is being stored, whatever becomes of it."""
        with suppress(FidfleetError):
            self._writer.wait()

    def _extract(self) -> None:
        shard = self._open
        if waiting := sum(map(len, shard.waiting)):
            described = shard.samples[-waiting:] or None
            shard.extracted.append(self._runner.extract(shard.waiting, self._wanted, described))
            shard.waiting = []
