"""Finds, and when told deletes, the large objects that nothing needs any more.

Records of jobs and their results are small, and always stay.
"""

import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, cast

from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import Unreadable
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
    garbage, unreadable = {}, list[str]()
    needed, uploading = _needed(store, before, unreadable)

    def old(prefix: str, limit: float = before) -> Iterator[tuple[str, StoredObject]]:
        found = (each for each in store.objects(prefix) if each.modified < limit)
        return ((each.key.removeprefix(prefix), each) for each in found if content_of(each.key))

    two_days_ago, hold_expiry = time.time() - 2 * 86_400, time.time() - HOLD_SECONDS
    garbage["cached factors"] = [o for _, o in old(keys.FACTORS)]
    garbage["failure listings"] = [o for _, o in old(keys.FAILURES, min(before, two_days_ago))]
    garbage["pins of killed commands"] = [o for _, o in old(keys.GC_HOLDS, hold_expiry)]
    if not unreadable:
        garbage["features and pictures"] = [
            o for name, o in old(keys.SHARDS) if ("shard", name.partition("/")[0]) not in needed
        ]
    # An upload in progress relies on chunks that no manifest lists yet.
    if not (uploading or unreadable):
        dropped = [
            o for name, o in old(keys.BUNDLES) if ("upload", name.partition(".")[0]) not in needed
        ]
        manifests = {key for key in store.keys(keys.BUNDLES) if content_of(key) is Manifest}
        kept = _read_all(store, manifests - {each.key for each in dropped}, unreadable)
        chunks = {chunk for manifest in kept for chunk in manifest.chunks}
        if not unreadable:
            garbage["lists of uploaded inputs"] = dropped
            garbage["uploaded inputs"] = [o for name, o in old(keys.CHUNKS) if name not in chunks]
    return Garbage(garbage, sorted(unreadable))


def _needed(store: Store, before: float, unreadable: list[str]) -> tuple[set[Kept], bool]:
    """Return what must be kept, and whether any command is uploading its inputs.

    It follows gc holds, open and recent jobs, and the records under `GC_ROOTS`. Holds are read
    first, because a command removes its hold only after writing what replaces it.
    """

    def newer(prefix: str, limit: float) -> list[str]:
        return [o.key for o in store.objects(prefix) if o.modified >= limit and content_of(o.key)]

    holds = list(_read_all(store, newer(keys.GC_HOLDS, time.time() - HOLD_SECONDS), unreadable))
    needed: set[Kept] = {kept for hold in holds if hold.job for kept in hold.job.keeps()}
    needed.update(("job", each.job) for each in JobLog(store).open_rounds())
    needed.update(("job", key.split("/")[2]) for key in newer(keys.JOBS, before))
    listed = (key for prefix in GC_ROOTS for key in store.keys(prefix))
    roots = (key for key in listed if hasattr(content_of(key), "keeps"))
    for record in _read_all(store, roots, unreadable):
        needed.update(record.keeps())
    jobs = [keys.job(name) for kind, name in needed if kind == "job" and name]
    for job in _read_all(store, jobs, unreadable):
        needed.update(job.keeps())
    return needed, any(hold.job is None for hold in holds)


def _read_all(store: Store, names: Iterable[str], unreadable: list[str]) -> Iterator[Any]:
    """Read the records at some keys. The error of one that cannot be read goes in `unreadable`."""

    def read(key: str) -> Any:
        try:
            return documents.find(store, key, cast(type, content_of(key)))
        except Unreadable as error:
            unreadable.append(str(error))
            return None

    return filter(None, prefetch_map(read, names, 8))
