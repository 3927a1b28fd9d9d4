"""Puts a shard together from parts that other workers have computed.

A fleet with idle workers cuts a shard into parts, at the boundaries of the generator's batches.
The whole shard is then stored under its usual id, so no job can tell that it was cut.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import Missing
from fidfleet_storage.formats import keys
from fidfleet_storage.prefetch import prefetch_map
from fidfleet_storage.records.job import ShardWork
from fidfleet_storage.records.result import Provenance
from fidfleet_storage.repositories.outputs import read_output
from fidfleet_storage.repositories.shard_lookup import missing_among
from fidfleet_storage.repositories.shard_parts import gaps, part_of, without_overlaps
from fidfleet_workers.shard.extraction import Extracted, ShardResult

_Part = tuple[Extracted, Provenance]


def join_parts(
    store: Store,
    work: ShardWork,
    present: Collection[str],
    compute: Callable[[ShardWork], ShardResult],
) -> ShardResult:
    """Return a shard's outputs, from its stored parts and by calling `compute` for the other rows.

    `present` holds the keys in the shard's folder.
    """
    stored = _stored_rows(work, present)
    read = prefetch_map(lambda rows: _read(store, part_of(work, rows)), stored, 4)
    parts = {rows: part for rows, part in zip(stored, read, strict=True) if part}
    if not parts:
        return compute(work)
    for gap in gaps(parts, work.shard.count):
        computed = compute(part_of(work, gap))
        rows = {output: torch.from_numpy(computed.arrays[output]) for output in work.outputs}
        made = computed.provenance
        parts[gap] = Extracted(rows, Counter(made.resolutions), frozenset(made.tf32 or ())), made
    order = sorted(parts, key=lambda rows: rows.start)
    provenances = [parts[rows][1] for rows in order]
    if not _are_one_run(order, provenances):
        return compute(work)
    extracted = Extracted.join([parts[rows][0] for rows in order])
    return ShardResult.of(work.images.label, work.shard, extracted, _merged(order, provenances))


def _stored_rows(work: ShardWork, present: Collection[str]) -> list[range]:
    """The rows of the complete parts, in order, without any that overlap an earlier one."""
    found = (re.search(rf"/{keys.PART}(\d+)-(\d+)/", key) for key in present)
    named = {(int(each[1]), int(each[2])) for each in found if each}
    return without_overlaps(
        p for p in named if not missing_among(present, part_of(work, range(*p)))
    )


def _read(store: Store, part: ShardWork) -> _Part | None:
    with suppress(Missing):
        rows, tf32 = {}, set[str]()
        for output in part.outputs:
            with (stored := read_output(store, part.shard.id, output, part.precision)).file:
                rows[output], provenance = torch.from_numpy(stored.rows), stored.provenance
            if provenance.used_tf32(output.protocol):
                tf32.add(str(output.protocol))
        return Extracted(rows, Counter(provenance.resolutions), frozenset(tf32)), provenance
    return None


def _are_one_run(order: Sequence[range], provenances: Sequence[Provenance]) -> bool:
    """Whether the parts have the samples that one worker would have made.

    They always do, unless a global random state made them depend on the batches and the device.
    """
    sizes = {each.noise_batch_size for each in provenances if each.noise_batch_size}
    if not sizes:
        return True
    is_aligned = len(sizes) == 1 and all(rows.start % min(sizes) == 0 for rows in order)
    return is_aligned and len({each.device for each in provenances}) == 1


def _merged(order: Sequence[range], provenances: Sequence[Provenance]) -> Provenance:
    def each(field: str) -> list:  # type: ignore[type-arg]
        return [value for one in provenances if (value := getattr(one, field)) is not None]

    ends, total = [end for pair in each("float_range") for end in pair], order[-1].stop
    below = above = 0.0
    for rows, one in zip(order, provenances, strict=True):
        below += len(rows) / total * (one.far_outside or (0, 0))[0]
        above += len(rows) / total * (one.far_outside or (0, 0))[1]
    return replace(
        provenances[0],
        device=" and ".join(sorted(set(each("device")))),
        exif_rotated=sum(each("exif_rotated")),
        float_range=(min(ends), max(ends)) if ends else None,
        noise_batch_size=max(each("noise_batch_size"), default=None),
        notes=tuple(dict.fromkeys(note for notes in each("notes") for note in notes)),
        transparent=sum(each("transparent")),
        several_frames=sum(each("several_frames")),
        deep_peak=max(each("deep_peak"), default=None),
        far_outside=(below, above) if each("far_outside") else None,
    )
