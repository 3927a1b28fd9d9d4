"""Takes a set's images from memory on each rank, and joins the ranks' shards into one set."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from fidfleet.config.specs import FileSpec
from fidfleet.plan.files import DEFAULT_SHARD_SIZE
from fidfleet.run.live.ranks import world_size
from fidfleet.run.live.session import Session
from fidfleet_storage.digest import make_id
from fidfleet_storage.errors import BadInput
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.records.sets import ImageSet, Sample, SampleList, Shard
from fidfleet_workers.live.collector import LiveShard, ShardCollector
from fidfleet_workers.live.fingerprints import digest_in_any_order
from fidfleet_workers.live.items import Images
from fidfleet_workers.live.pixels import Quantiser
from fidfleet_workers.sources.preparation import parse_preparation

SAMPLE_SHARD_SIZE = 5000
"""Larger than usual, since a live shard is never retried, and each one's sums take 17 MB."""


class ImageStream:
    """Takes one rank's images of one set, in any number of batches.

    Args:
        session: This rank's session.
        label: The set's name in messages and results.
        spec: The set's options. Its `source` is not read.
        is_reference: Whether these are real images.
        only_hash: Work out the shards' ids, and compute nothing.

    Attributes:
        collector: Holds this rank's shards.
        joined: The shards of all ranks, as of the last `join`.
    """

    def __init__(
        self,
        session: Session,
        label: str,
        spec: FileSpec,
        is_reference: bool,
        only_hash: bool = False,
    ) -> None:
        self._session, self._label, self._is_reference = session, label, is_reference
        self._wanted, self._mixed_sizes = session.wanted(is_reference), spec.mixed_sizes
        self._only_hash = only_hash
        self._preparation = parse_preparation(spec.prepare) if spec.prepare else None
        self._quantiser = Quantiser(label, spec.value_range, is_generated=not is_reference)
        self._has_names = not is_reference and any(m.needs_names for m in session.metrics)
        usual = DEFAULT_SHARD_SIZE if is_reference else SAMPLE_SHARD_SIZE
        self.shard_size = session.spec.run.shard_size or usual
        self.collector = ShardCollector(
            label,
            session.runner,
            replace(self._wanted, outputs=()) if only_hash else self._wanted,
            session.layered.store,
            self._preparation,
            self.shard_size,
            by_content=is_reference,
        )
        self.joined: list[LiveShard] = []

    def add(self, images: Images) -> None:
        """Take some images. It waits for no other rank."""
        if len(images.values):
            self._collect(self._quantiser.add(images))

    def join(self, are_parts: bool, keep: bool = False) -> ImageSet:
        """Bring every rank's shards to rank 0, and return the whole set on all ranks.

        Args:
            are_parts: Whether each rank chose its own images, and so may have repeated another's.
            keep: Move the shards to the real store in the end, even if features are not kept.
        """
        session, notes = self._session, []
        parts, ranges, repeats = zip(*session.ranks.each(self.flush), strict=True)
        if len(set(ranges) - {None}) > 1:
            raise BadInput(
                f"The ranks' parts of {self._label} seem to have different ranges of values. "
                "State the range with value_range (or reference_value_range)."
            )
        if are_parts and session.ranks.count > 1:
            digests = [digest_in_any_order(fingerprints_of(part)) for part in parts]
            kept: tuple[list[LiveShard], ...] = tuple(
                p if digests.index(digests[i]) == i else [] for i, p in enumerate(parts)
            )
            if sum(map(bool, kept)) < sum(map(bool, parts)):
                notes.append(
                    f"Several ranks had the same images in {self._label}; they count once."
                )
            if not kept[session.ranks.rank]:  # for good, in case this rank adds more images
                session.discard([shard.id for shard in self.collector.shards])
                self.collector.shards = []
            parts = kept
            if self._is_reference and (twice := _in_several(parts)):
                notes.append(f"{twice:,} real images came from several ranks, and count each time.")
        if self._quantiser.looks_like_0_to_1:
            notes.append(
                f"{self._label} has no negative value, though its stated range is -1 to 1."
            )
        if sum(repeats):
            notes.append(f"{sum(repeats):,} real images were given again, and count once.")
        if session.ranks.count < world_size() and not self._is_reference:
            notes.append("Only this rank's images were scored. For all, give distributed=True.")
        known = {shard.id for shard in self.joined}
        self.joined = [shard for part in parts for shard in part]
        if not self._only_hash:
            session.computed |= {shard.id for shard in self.joined} - known
        session.collect([[s.id for s in part] for part in parts], self._wanted, session.scratch)
        shards = in_sequence(self.joined)
        if self._is_reference:  # its id covers its pixels, so that scores compare between runs
            set_id = make_id("live", digest_in_any_order(fingerprints_of(self.joined)))
        else:
            set_id = make_id("live", [shard.id for shard in shards])
        if not (keep or session.keeps_features):
            session.temporary |= {set_id, *(shard.id for shard in shards)}
        if self._has_names:
            session.ranks.first(lambda: self._store_names(shards))
        images = ImageSet(set_id, self._label, "live", shards, preparation=self._preparation)
        return replace(images, mixed_sizes=self._mixed_sizes, notes=tuple(notes))

    def is_stored(self, limit: int | None) -> bool:
        """Whether rank 0 has the outputs of every rank's shards, or of their first `limit`."""
        store = self._session.layered.store
        parts = self._session.ranks.each(lambda: [s.id for s in self.flush()[0][:limit]])
        wanted = self._wanted.usable_keys(shard for part in parts for shard in part)
        return self._session.ranks.first(lambda: all(any(map(store.exists, ks)) for ks in wanted))

    def flush(self) -> tuple[list[LiveShard], tuple[float, float] | None, int]:
        """Store this rank's last shard. Return its shards, value range and number of repeats."""
        self._collect(self._quantiser.flush())
        self.collector.flush()
        return self.collector.shards, self._quantiser.limits, self.collector.repeats

    def _collect(self, ready: Iterable[Images]) -> None:
        for images in ready:
            labels = enumerate(images.labels if self._has_names else (), self.collector.count)
            samples = [Sample(index, f"{index:06d}", label) for index, label in labels]
            self.collector.add(images.values, samples, images.stats)

    def _store_names(self, shards: Sequence[Shard]) -> None:
        for shard, live in zip(shards, self.joined, strict=True):
            numbered = enumerate(live.samples, shard.start)
            samples = tuple(Sample(index, f"{index:06d}", each.label) for index, each in numbered)
            self._session.scratch.delete(key := keys.sample_list(shard.id))
            documents.write(self._session.scratch, key, SampleList(samples))


def in_sequence(shards: Sequence[LiveShard]) -> tuple[Shard, ...]:
    """Give live shards their positions in a set."""
    sizes = [len(shard.fingerprints) for shard in shards]
    starts = np.cumsum([0, *sizes]).tolist()
    return tuple(map(Shard, (shard.id for shard in shards), starts, sizes))


def _in_several(parts: Sequence[Sequence[LiveShard]]) -> int:
    """Count the images that are in more than one of the ranks' `parts`."""
    each_once = np.concatenate([np.unique(fingerprints_of(part)) for part in parts])
    return int(np.count_nonzero(np.unique(each_once, return_counts=True)[1] > 1))


def fingerprints_of(shards: Sequence[LiveShard]) -> np.ndarray:
    """Return the fingerprints of all the images in some shards."""
    return np.concatenate([np.empty(0, np.int64), *(shard.fingerprints for shard in shards)])
