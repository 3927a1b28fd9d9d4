"""Finds, and when told frees, the space that nothing needs any more.

Records of jobs and their results are small, and always stay.
"""

import time
from collections import Counter
from dataclasses import dataclass, field

from fidfleet_storage.backends.store import Store
from fidfleet_storage.formats import keys
from fidfleet_storage.locks.gc_holds import HOLD_SECONDS, gc_lock
from fidfleet_storage.records.objects import StoredObject
from fidfleet_storage.repositories.compaction import compact, find_scatters
from fidfleet_storage.repositories.inventory import (
    Inventory,
    delete_all,
    subject_of,
    take_inventory,
)
from fidfleet_storage.repositories.needs import Keeper, Needs, NeedsReader

_TWO_DAYS = 2 * 86_400
_KINDS = {
    keys.SHARDS: "features and pictures",
    keys.BUNDLES: "lists of uploaded inputs",
    keys.CHUNKS: "uploaded inputs",
}
_SCATTERS = "scatter matrices"


@dataclass(frozen=True)
class GcOptions:
    """What gc may free.

    Attributes:
        older_than: The age in seconds up to which a job keeps its features and inputs.
        compact: Whether to drop the scatters of the partials that stay.
        include_live: Whether old jobs also lose features that cannot be computed again.
    """

    older_than: float
    compact: bool = False
    include_live: bool = False


@dataclass
class Garbage:
    """What can be freed, and what stands in the way of more.

    Attributes:
        needs: What the store's records need.
        kept: The objects of shards and uploads that stay.
        by_kind: Under a description of their kind, the objects with the bytes that each frees.
        held: By the key of a command's hold, the bytes that would be freed if no command held them.
    """

    needs: Needs
    kept: Inventory
    by_kind: dict[str, dict[StoredObject, int]]
    held: Counter[str] = field(default_factory=Counter)

    @property
    def live_bytes(self) -> int:
        """The bytes that stay only because they belong to old jobs that scored from memory."""
        return sum(o.size for o, keepers in self.kept.items() if keepers == {Keeper("live jobs")})


def collect(store: Store, options: GcOptions, delete: bool) -> Garbage:
    """Find what can be freed, and with `delete` free it."""
    reader = NeedsReader(store)
    if delete:
        reader.everything(0)  # the slow reading is done before other commands have to wait
        with gc_lock(store) as lock:
            garbage = find_garbage(reader, options)
            delete_all(store, lock, [o for found in garbage.by_kind.values() for o in found])
    else:
        garbage = find_garbage(reader, options)
    if options.compact:
        idle = {}
        for found, size in find_scatters(store, garbage.kept, garbage.needs.jobs.values()).items():
            at_work = [keeper for keeper in garbage.kept[found] if keeper.is_at_work]
            if not at_work:
                idle[found] = size
            elif not _is_only_held(garbage.kept[found]):  # or it has been counted whole
                garbage.held.update({each.name: size for each in at_work if each.kind == "command"})
        garbage.by_kind[_SCATTERS] = compact(reader, idle) if delete else idle
    return garbage


def find_garbage(reader: NeedsReader, options: GcOptions) -> Garbage:
    """Find the objects that can be deleted whole."""
    now = time.time()
    before = now - options.older_than
    needs = reader.everything(before)
    of_jobs = {kept for job in needs.jobs.values() for kept in job.keeps() if kept[0] == "shard"}

    def is_old(found: StoredObject) -> bool:
        # Compaction renews a partial's time, which must not give an old job another month.
        is_of_a_job = subject_of(found.key) in of_jobs
        return found.modified < (max(before, now - _TWO_DAYS) if is_of_a_job else before)

    def older(prefix: str, limit: float) -> list[StoredObject]:
        return [found for found in reader.objects(prefix) if found.modified < limit]

    by_kind = {
        "cached factors": older(keys.FACTORS, before),
        "failure listings": older(keys.FAILURES, min(before, now - _TWO_DAYS)),
        "pins of killed commands": older(keys.GC_HOLDS, now - HOLD_SECONDS),
    }
    inventory = take_inventory(reader, needs, is_old, not options.include_live)
    if not needs.unreadable:
        by_kind |= {kind: [] for kind in _KINDS.values()}
    garbage = Garbage(needs, {}, {})
    for found, keepers in inventory.items():
        if keys.is_part(found.key) and found.modified < now - _TWO_DAYS:
            by_kind.setdefault("parts of shards", []).append(found)
        elif keepers:
            garbage.kept[found] = keepers
            if _is_only_held(keepers) and is_old(found):
                garbage.held.update({keeper.name: found.size for keeper in keepers})
        else:
            kind = next(kind for prefix, kind in _KINDS.items() if found.key.startswith(prefix))
            by_kind.setdefault(kind, []).append(found)
    garbage.by_kind = {kind: {o: o.size for o in found} for kind, found in by_kind.items()}
    return garbage


def _is_only_held(keepers: frozenset[Keeper]) -> bool:
    return all(keeper.kind == "command" for keeper in keepers)
