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
from fidfleet_workers.live.datasets import IndexedSet, Share, open_live_set
from fidfleet_workers.live.fingerprints import digest_in_any_order
from fidfleet_workers.live.items import Images
from fidfleet_workers.live.pixels import Quantiser
from fidfleet_workers.sources.container import ReadOptions
from fidfleet_workers.sources.preparation import parse_preparation

SAMPLE_SHARD_SIZE = 5000
"""Larger than usual, since a live shard is never retried, and each one's sums take 17 MB."""


def read_options(spec: FileSpec) -> ReadOptions:
    """Return those of a set's options that say how to read it."""
    return ReadOptions(spec.column, spec.layout, spec.value_range, spec.exclude)


class ImageStream:
    """Takes one rank's images of one set, in any number of batches.

    Args:
        session: This rank's session.
        label: The set's name in messages and results.
        spec: The set's options. Its `source` is not read.
        is_reference: Whether these are real images.

    Attributes:
        collector: Holds this rank's shards.
        joined: The shards of all ranks, as of the last `join`.
    """

    def __init__(self, session: Session, label: str, spec: FileSpec, is_reference: bool) -> None:
        self._session, self._label, self._is_reference = session, label, is_reference
        self._wanted, self._mixed_sizes = session.wanted(is_reference), spec.mixed_sizes
        self._preparation = parse_preparation(spec.prepare) if spec.prepare else None
        self._quantiser = Quantiser(label, spec.value_range, is_generated=not is_reference)
        self._has_names = not is_reference and any(m.needs_names for m in session.metrics)
        size = session.spec.run.shard_size
        size = size or (DEFAULT_SHARD_SIZE if is_reference else SAMPLE_SHARD_SIZE)
        self.collector = ShardCollector(
            label,
            session.runner,
            self._wanted,
            session.layered.store,
            self._preparation,
            size,
            is_reference,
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
        parts, ranges, repeats = zip(*session.ranks.each(self._flush), strict=True)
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
                notes.append(f"Several ranks gave the same {self._label}, which count once.")
            parts = kept
        if sum(repeats):
            notes.append(f"{sum(repeats):,} real images were given again, and count once.")
        if session.ranks.count < world_size() and not self._is_reference:
            notes.append("Only this rank's images were scored. For all, give distributed=True.")
        known = {shard.id for shard in self.joined}
        self.joined = [shard for part in parts for shard in part]
        session.computed |= {shard.id for shard in self.joined if not shard.was_stored} - known
        session.collect([[s.id for s in part] for part in parts], self._wanted, session.scratch)
        shards = in_sequence(self.joined)
        # A reference's id covers its pixels, so that scores against it compare between runs.
        content = digest_in_any_order(fingerprints_of(self.joined))
        set_id = make_id("live", content if self._is_reference else [s.id for s in shards])
        if not (keep or session.keeps_features):
            session.temporary |= {set_id, *(shard.id for shard in shards)}
        if self._has_names:
            session.ranks.first(lambda: self._store_names(shards))
        images = ImageSet(set_id, self._label, "live", shards, preparation=self._preparation)
        return replace(images, mixed_sizes=self._mixed_sizes, notes=tuple(notes))

    def _flush(self) -> tuple[list[LiveShard], tuple[float, float] | None, int]:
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


def read_set(session: Session, spec: FileSpec, is_reference: bool) -> ImageSet:
    """Read a dataset, a loader or an iterator, and return it as a set on every rank.

    If all ranks hold the same one, each reads a share of it. Otherwise each reads its own, and
    together they make the set.
    """
    ranks, progress, options = session.ranks, session.stager.progress, read_options(spec)
    source = ranks.here(lambda: open_live_set(spec.source, options))
    label, is_indexed = source.reader.label, isinstance(source, IndexedSet)
    stream = ranks.here(lambda: ImageStream(session, label, spec, is_reference))
    is_shared = ranks.count == 1 or len(set(ranks.each(source.signature))) == 1
    count = spec.count
    if count and not is_shared:
        count = len(range(count)[ranks.share.of(count)])

    def read() -> int:
        total = source.select(ranks.share if is_shared else Share(), count, spec.seed)
        with progress.stage(label, total or 0):
            for images in source:
                stream.add(images)
                if total:
                    progress.advance_to(stream.collector.count)
        return source.checksum

    try:
        checksums = ranks.each(read)
    finally:
        stream.collector.abandon()
    if len(set(checksums)) > 1:
        raise BadInput(
            f"{label} begins alike on all ranks, and then differs. Give every rank the same "
            "images in the same order, or each rank its own."
        )
    # Another call would find the shards of an indexed reference again, so they are worth storing.
    images = stream.join(are_parts=not is_shared, keep=is_reference and is_indexed)
    if spec.count and images.count != spec.count:
        raise BadInput(
            f"The ranks gave {images.count:,} different images of {label}, and not the "
            f"{spec.count:,} asked for. Give them in the same order on every rank."
        )
    notes = (
        [f"Only the first {spec.count:,} images of {label} were read."]
        if spec.count and not is_indexed
        else []
    )
    if not is_shared:
        notes.append(f"The ranks had different images in {label}, and all of them were scored.")
    drawn_from = source.drawn_from if is_shared else None
    return replace(images, drawn_from=drawn_from, notes=(*images.notes, *notes))


def in_sequence(shards: Sequence[LiveShard]) -> tuple[Shard, ...]:
    """Give live shards their positions in a set."""
    sizes = [len(shard.fingerprints) for shard in shards]
    starts = np.cumsum([0, *sizes]).tolist()
    return tuple(map(Shard, (shard.id for shard in shards), starts, sizes))


def fingerprints_of(shards: Sequence[LiveShard]) -> np.ndarray:
    """Return the fingerprints of all the images in some shards."""
    return np.concatenate([np.empty(0, np.int64), *(shard.fingerprints for shard in shards)])
