"""Finds, and when told deletes, the large objects that nothing needs any more.

Records of jobs and their results are small, and always stay.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, cast

from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import Missing, Unreadable
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.formats.layout import GC_ROOTS, content_of
from fidfleet_storage.locks.gc_holds import HOLD_SECONDS, gc_lock
from fidfleet_storage.prefetch import prefetch_map
from fidfleet_storage.records.objects import Kept, Manifest, StoredObject
from fidfleet_storage.repositories.joblog import JobLog


@dataclass
class Garbage:
    """The objects that can be deleted.

    Attributes:
        by_kind: The objects, under a description of their kind.
        unreadable: Errors from records that could not be read. Features and inputs that such a
            record might need are all kept.
    """

    by_kind: dict[str, list[StoredObject]]
    unreadable: list[str]


@dataclass
class _Needed:
    """What must be kept: the ids of jobs, shards and uploads, by those three kinds."""

    store: Store
    ids: defaultdict[str, set[str | None]] = field(default_factory=lambda: defaultdict(set))
    uploading: bool = False
    unreadable: list[str] = field(default_factory=list)

    def read_all(self, names: Iterable[str]) -> Iterator[Any]:
        """Read the records at some keys. One that cannot be read is noted in `unreadable`."""

        def read(key: str) -> Any:
            try:
                return documents.read(self.store, key, cast(type, content_of(key)))
            except Missing:
                return None
            except Unreadable as error:
                self.unreadable.append(str(error))
                return None

        return filter(None, prefetch_map(read, names, 8))

    def add(self, kept: Iterable[Kept]) -> None:
        """Keep what a record's `keeps()` lists."""
        for kind, name in kept:
            self.ids[kind].add(name)


def collect(store: Store, older_than: float, delete: bool) -> Garbage:
    """Find the unneeded objects older than `older_than` seconds, and with `delete` remove them."""
    if not delete:
        return _find(store, time.time() - older_than)
    with gc_lock(store) as lock, ThreadPoolExecutor(8) as pool:
        garbage = _find(store, time.time() - older_than)

        def remove(found: StoredObject) -> None:
            lock.check()  # if the lock expired, a new command may be using this object
            store.delete(found.key)

        for objects in garbage.by_kind.values():  # manifests before their chunks
            list(pool.map(remove, objects))
    return garbage


def _find(store: Store, before: float) -> Garbage:
    needed, garbage = _needed(store, before), {}

    def old(prefix: str, limit: float = before) -> Iterator[tuple[str, StoredObject]]:
        found = (each for each in store.objects(prefix) if each.modified < limit)
        return ((each.key.removeprefix(prefix), each) for each in found if content_of(each.key))

    two_days_ago, hold_expiry = time.time() - 2 * 86_400, time.time() - HOLD_SECONDS
    garbage["cached factors"] = [o for _, o in old(keys.FACTORS)]
    garbage["failure listings"] = [o for _, o in old(keys.FAILURES, min(before, two_days_ago))]
    garbage["pins of killed commands"] = [o for _, o in old(keys.GC_HOLDS, hold_expiry)]
    if not needed.unreadable:
        garbage["features and pictures"] = [
            o for name, o in old(keys.SHARDS) if name.partition("/")[0] not in needed.ids["shard"]
        ]
    # An upload in progress relies on chunks that no manifest lists yet.
    if not (needed.uploading or needed.unreadable):
        dropped = [
            o for name, o in old(keys.BUNDLES) if name.partition(".")[0] not in needed.ids["upload"]
        ]
        manifests = {key for key in store.keys(keys.BUNDLES) if content_of(key) is Manifest}
        kept = needed.read_all(manifests - {each.key for each in dropped})
        chunks = {chunk for manifest in kept for chunk in manifest.chunks}
        if not needed.unreadable:
            garbage["lists of uploaded inputs"] = dropped
            garbage["uploaded inputs"] = [o for name, o in old(keys.CHUNKS) if name not in chunks]
    return Garbage(garbage, sorted(needed.unreadable))


def _needed(store: Store, before: float) -> _Needed:
    """Follow gc holds, open and recent jobs, and the records under `GC_ROOTS`.

    Holds are read first, because a command removes its hold only after writing what replaces it.
    """
    needed = _Needed(store)

    def newer(prefix: str, limit: float) -> list[str]:
        return [o.key for o in store.objects(prefix) if o.modified >= limit and content_of(o.key)]

    for hold in needed.read_all(newer(keys.GC_HOLDS, time.time() - HOLD_SECONDS)):
        needed.uploading |= hold.job is None
        needed.add(hold.job.keeps() if hold.job else ())
    needed.add(("job", each.job) for each in JobLog(store).open_rounds())
    needed.add(("job", key.split("/")[2]) for key in newer(keys.JOBS, before))
    roots = (key for prefix in GC_ROOTS for key in store.keys(prefix))
    for record in needed.read_all(key for key in roots if hasattr(content_of(key), "keeps")):
        needed.add(record.keeps())
    for job in needed.read_all(keys.job(job) for job in list(needed.ids["job"]) if job):
        needed.add(job.keeps())
    return needed
