"""Reads a whole dataset, loader or iterator into a set, with each rank reading its share."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from fidfleet.config.specs import FileSpec
from fidfleet.plan.file_sources import read_options
from fidfleet.run.live.session import Session
from fidfleet.run.live.streamed import ImageStream
from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.sets import ImageSet
from fidfleet_workers.live.datasets import IndexedSet, Share, open_live_set
from fidfleet_workers.live.items import Images
from fidfleet_workers.sources.value_range import MIN_SAMPLES_TO_CHECK


def read_set(session: Session, spec: FileSpec, is_reference: bool) -> ImageSet:
    """Read a live set, and return it on every rank.

    If all ranks hold the same one, each reads a share of it. Otherwise each reads its own, and
    together they make the set.
    """
    ranks, count = session.ranks, spec.count
    source = ranks.here(lambda: open_live_set(spec.source, read_options(spec)))
    label, is_indexed = source.reader.label, isinstance(source, IndexedSet)
    is_shared = ranks.count == 1 or len(set(ranks.each(source.signature))) == 1
    if count and not is_shared:
        count = len(range(count)[ranks.share.of(count)])
    total = ranks.here(
        lambda: source.select(ranks.share if is_shared else Share(), count, spec.seed)
    )
    new_stream = partial(ImageStream, session, label, spec, is_reference)

    # A reference with indices gives the same shards in every call, so they are worth storing.
    is_reusable = is_reference and all(ranks.each(lambda: is_indexed))
    stream = None
    if is_reusable and isinstance(source, IndexedSet):
        stream = _already_stored(session, source, partial(new_stream, only_hash=True))
    if stream is None:
        _feed(session, stream := new_stream(), source, label, total)
    if len(set(ranks.each(lambda: source.checksum))) > 1:
        raise BadInput(
            f"{label} begins alike on all ranks, and then differs. Give every rank the same "
            "images in the same order, or each rank its own."
        )
    images = stream.join(are_parts=not is_shared, keep=is_reusable)
    if spec.count and images.count != spec.count:
        raise BadInput(
            f"The ranks gave {images.count:,} different images of {label}, and not the "
            f"{spec.count:,} asked for. Give them in the same order on every rank."
        )
    notes = list(images.notes)
    if spec.count and not is_indexed:
        notes.append(f"Only the first {spec.count:,} images of {label} were read.")
    if not is_shared:
        notes.append(f"The ranks had different images in {label}, and all of them were scored.")
    return replace(images, drawn_from=source.drawn_from if is_shared else None, notes=tuple(notes))


def _already_stored(
    session: Session, source: IndexedSet, new_stream: Callable[[], ImageStream]
) -> ImageStream | None:
    """Hash a set without extracting it, and return its stream if rank 0 has all its shards.

    Each rank's first shard is tried first, so that a new set is not read twice from end to end.
    """
    stream, label = new_stream(), source.reader.label
    first = replace(source, indices=source.indices[: max(stream.shard_size, MIN_SAMPLES_TO_CHECK)])
    _feed(session, stream, first, label, len(first.indices))
    if not stream.is_stored(limit=1):
        return None
    if any(session.ranks.each(lambda: len(first.indices) < len(source.indices))):
        _feed(session, stream := new_stream(), source, label, len(source.indices))
    return stream if stream.is_stored(limit=None) else None


def _feed(
    session: Session, stream: ImageStream, source: Iterable[Images], label: str, total: int | None
) -> None:
    """Have every rank add all of its `source` to its stream. `total` is its size, if known."""
    progress = session.stager.progress

    def read() -> None:
        with progress.stage(label, total or 0):
            for images in source:
                stream.add(images)
                progress.advance_to(stream.collector.count)
            stream.flush()

    try:
        session.ranks.each(read)
    finally:
        stream.collector.abandon()
