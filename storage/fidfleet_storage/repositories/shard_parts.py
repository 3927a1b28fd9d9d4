"""Parts of a shard, which several workers compute at once and one of them then joins."""

from collections.abc import Iterable
from dataclasses import replace

from fidfleet_storage.formats import keys
from fidfleet_storage.records.job import ShardWork
from fidfleet_storage.records.sets import Shard


def part_of(work: ShardWork, rows: range) -> ShardWork:
    """Return the work of computing only some rows of a shard."""
    whole = work.shard
    part = Shard(keys.part_id(whole.id, rows), whole.start + rows.start, len(rows), whole.content)
    return replace(work, shard=part, whole=whole)


def without_overlaps(parts: Iterable[tuple[int, int]]) -> list[range]:
    """Return the rows of `parts` in order, leaving out any part that overlaps an earlier one."""
    chosen: list[range] = []
    for start, stop in sorted(parts, key=lambda part: (part[0], -part[1])):
        if not chosen or start >= chosen[-1].stop:
            chosen.append(range(start, stop))
    return chosen


def gaps(parts: Iterable[range], count: int) -> list[range]:
    """Return the runs of a shard's `count` rows that lie outside some ordered, separate `parts`."""
    ends = [0, *(end for rows in parts for end in (rows.start, rows.stop)), count]
    return list(filter(None, map(range, ends[::2], ends[1::2])))
