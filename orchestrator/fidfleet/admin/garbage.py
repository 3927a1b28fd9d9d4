"""Finds, and when told deletes, the large objects that nothing needs any more.

Records of jobs and their results are small, and always stay.
"""

import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import Missing, Unreadable
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.formats.layout import content_of
from fidfleet_storage.locks.gc_holds import HOLD_SECONDS, gc_lock
from fidfleet_storage.prefetch import prefetch_map
from fidfleet_storage.records.boards import EntryEvent, Rules
from fidfleet_storage.records.job import GcHold, Job
from fidfleet_storage.records.nightly import Point, SeenCheckpoint
from fidfleet_storage.records.objects import Manifest, StoredObject
from fidfleet_storage.records.sets import Attachment, ImageSet
from fidfleet_storage.repositories.joblog import JobLog

T = TypeVar("T")


@dataclass
class Garbage:
    by_kind: dict[str, list[StoredObject]]
    unreadable: list[str]  # why features and inputs are all being kept, if they are


@dataclass
class _Needed:
    store: Store
    shards: set[str] = field(default_factory=set)
    bundles: set[str | None] = field(default_factory=set)
    uploading: bool = False
    unreadable: list[str] = field(default_factory=list)

    def read_all(self, names: Iterable[str], kind: type[T]) -> Iterator[T]:
        """A record that cannot be read could name anything, and is noted in `unreadable`."""

        def read(key: str) -> T | None:
            try:
                return documents.read(self.store, key, kind)
            except Missing:
                return None
            except Unreadable as error:
                self.unreadable.append(str(error))
                return None

        return filter(None, prefetch_map(read, names, 8))

    def read_under(self, prefix: str, kind: type[T]) -> Iterator[T]:
        return self.read_all((k for k in self.store.keys(prefix) if content_of(k) is kind), kind)

    def add_set(self, images: ImageSet) -> None:
        self.shards.update(shard.id for shard in images.shards)
        self.bundles.update(shard.content for shard in images.shards)
        if generator := images.generator:
            files = (
                generator.checkpoint,
                generator.snapshot,
                generator.prompts,
                *generator.assets.values(),
            )
            self.bundles.update(file.sha256 for file in files if isinstance(file, Attachment))

    def add_job(self, job: Job) -> None:
        self.add_set(job.samples)
        self.add_set(job.reference)
        self.bundles.update(protocol.weights_sha256 for protocol in job.protocols)


def collect(store: Store, older_than: float, delete: bool) -> Garbage:
    """What is unneeded and at least `older_than` seconds old."""
    if not delete:
        return _find(store, time.time() - older_than)
    with gc_lock(store) as lock, ThreadPoolExecutor(8) as pool:
        garbage = _find(store, time.time() - older_than)

        def remove(found: StoredObject) -> None:
            lock.check()  # without the lock, a command may have begun that needs this again
            store.delete(found.key)

        for objects in garbage.by_kind.values():  # manifests before their chunks
            list(pool.map(remove, objects))
    return garbage


def _find(store: Store, before: float) -> Garbage:
    needed, garbage = _needed(store, before), {}

    def old(prefix: str, limit: float = before) -> Iterator[tuple[str, StoredObject]]:
        found = (each for each in store.objects(prefix) if each.modified < limit)
        return ((each.key.removeprefix(prefix), each) for each in found if content_of(each.key))

    garbage["cached factors"] = [o for _, o in old(keys.FACTORS)]
    garbage["failure listings"] = [
        o for _, o in old(keys.FAILURES, min(before, time.time() - 2 * 86_400))
    ]
    garbage["pins of killed commands"] = [
        o for _, o in old(keys.GC_HOLDS, time.time() - HOLD_SECONDS)
    ]
    if not needed.unreadable:
        garbage["features and pictures"] = [
            o for name, o in old(keys.SHARDS) if name.partition("/")[0] not in needed.shards
        ]
    # An upload in progress counts on chunks that no manifest names yet.
    if not (needed.uploading or needed.unreadable):
        dropped = [
            o for name, o in old(keys.BUNDLES) if name.partition(".")[0] not in needed.bundles
        ]
        manifests = {key for key in store.keys(keys.BUNDLES) if content_of(key) is Manifest}
        kept = needed.read_all(manifests - {each.key for each in dropped}, Manifest)
        chunks = {chunk for manifest in kept for chunk in manifest.chunks}
        if not needed.unreadable:
            garbage["lists of uploaded inputs"] = dropped
            garbage["uploaded inputs"] = [o for name, o in old(keys.CHUNKS) if name not in chunks]
    return Garbage(garbage, sorted(needed.unreadable))


def _needed(store: Store, before: float) -> _Needed:
    """Pins are read first: a command removes its pin only once what follows it has been written."""
    needed = _Needed(store)
    live = (
        each for each in store.objects(keys.GC_HOLDS) if each.modified > time.time() - HOLD_SECONDS
    )
    for pin in needed.read_all([each.key for each in live if content_of(each.key)], GcHold):
        needed.uploading |= pin.job is None
        if pin.job:
            needed.add_job(pin.job)
    jobs: set[str | None] = {each.job for each in JobLog(store).open_rounds()}
    jobs.update(
        each.key.split("/")[2]
        for each in store.objects(keys.JOBS)
        if each.modified >= before and content_of(each.key)
    )
    for reference in needed.read_under(keys.REFERENCES, ImageSet):
        needed.add_set(reference)
    for rules in needed.read_under(keys.BOARDS, Rules):
        needed.add_set(rules.reference)
        needed.bundles.add(rules.protocol.weights_sha256)
        needed.bundles.add(rules.prompts.sha256 if rules.prompts else None)
    jobs.update(event.job for event in needed.read_under(keys.BOARDS, EntryEvent))
    jobs.update(point.job for point in needed.read_under(keys.SERIES, Point))
    jobs.update(sighting.job for sighting in needed.read_under(keys.SERIES, SeenCheckpoint))
    for job in needed.read_all([keys.job(job) for job in jobs if job], Job):
        needed.add_job(job)
    needed.bundles.update(key.removeprefix(keys.WEIGHTS) for key in store.keys(keys.WEIGHTS))
    return needed
