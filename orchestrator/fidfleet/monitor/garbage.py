"""Finds, and when told deletes, the large objects that nothing needs any more.

Records of jobs and their results are small, and always stay.
"""

import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import TypeVar

from fidfleet.leaderboard.board import Board, board_names
from fidfleet.references import get_reference, reference_names
from fidfleet_storage import documents, keys
from fidfleet_storage.ahead import map_ahead
from fidfleet_storage.bundles import Manifest
from fidfleet_storage.errors import Missing
from fidfleet_storage.joblog import JobLog
from fidfleet_storage.pins import PIN_SECONDS, collecting
from fidfleet_storage.records.job import Job, Pin
from fidfleet_storage.records.nightly import Point, Sighting
from fidfleet_storage.records.objects import StoredObject
from fidfleet_storage.records.sets import Attachment, ImageSet
from fidfleet_storage.store import Store

T = TypeVar("T")


@dataclass
class _Needed:
    shards: set[str] = field(default_factory=set)
    bundles: set[str | None] = field(default_factory=set)
    uploading: bool = False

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


def collect(store: Store, older_than: float, delete: bool) -> dict[str, list[StoredObject]]:
    """By kind, what is unneeded and at least `older_than` seconds old."""
    with collecting(store) if delete else nullcontext():
        garbage = _find(store, time.time() - older_than)
        with ThreadPoolExecutor(8) as pool:
            for objects in garbage.values() if delete else ():  # manifests before their chunks
                list(pool.map(store.delete, (each.key for each in objects)))
    return garbage


def _find(store: Store, before: float) -> dict[str, list[StoredObject]]:
    needed, garbage = _needed(store, before), {}

    def old(prefix: str) -> Iterator[tuple[str, StoredObject]]:
        found = (each for each in store.objects(prefix) if each.modified < before)
        return ((each.key.removeprefix(prefix), each) for each in found)

    garbage["features and pictures"] = [
        o for name, o in old(keys.SHARDS) if name.partition("/")[0] not in needed.shards
    ]
    garbage["cached factors"] = [o for _, o in old(keys.FACTORS)]
    garbage["failure listings"] = [
        o for _, o in old(keys.FAILURES) if o.modified < time.time() - 2 * 86_400
    ]
    garbage["pins of killed commands"] = [
        o for o in store.objects(keys.PINS) if o.modified < time.time() - PIN_SECONDS
    ]
    if not needed.uploading:  # an upload in progress counts on chunks that no manifest names yet
        dropped = [
            o for name, o in old(keys.BUNDLES) if name.removesuffix(".json") not in needed.bundles
        ]
        kept = set(store.keys(keys.BUNDLES)) - {each.key for each in dropped}
        chunks = {
            chunk for manifest in _read_all(store, kept, Manifest) for chunk in manifest.chunks
        }
        garbage["lists of uploaded inputs"] = dropped
        garbage["uploaded inputs"] = [o for name, o in old(keys.CHUNKS) if name not in chunks]
    return garbage


def _needed(store: Store, before: float) -> _Needed:
    """Pins are read first: a command removes its pin only once what follows it has been written."""
    needed = _Needed()
    live = [
        each.key for each in store.objects(keys.PINS) if each.modified > time.time() - PIN_SECONDS
    ]
    for pin in _read_all(store, live, Pin):
        needed.uploading |= pin.job is None
        if pin.job:
            needed.add_job(pin.job)
    jobs: set[str | None] = {each.job for each in JobLog(store).open_rounds()}
    jobs.update(
        each.key.split("/")[2] for each in store.objects(keys.JOBS) if each.modified >= before
    )
    for name in reference_names(store):
        needed.add_set(get_reference(store, name))
    for name in board_names(store):
        board = Board.open(store, name)
        needed.add_set(board.rules.reference)
        needed.bundles.add(board.rules.protocol.weights_sha256)
        needed.bundles.add(board.rules.prompts.sha256 if board.rules.prompts else None)
        jobs.update(board.event(key).job for key in board.history())
    series = store.keys(keys.SERIES)
    points, seen = ([key for key in series if key.split("/")[4] == k] for k in ("points", "seen"))
    jobs.update(point.job for point in _read_all(store, points, Point))
    jobs.update(sighting.job for sighting in _read_all(store, seen, Sighting))
    for job in _read_all(store, [keys.job(job) for job in jobs if job], Job):
        needed.add_job(job)
    needed.bundles.update(key.removeprefix(keys.WEIGHTS) for key in store.keys(keys.WEIGHTS))
    return needed


def _read_all(store: Store, names: Iterable[str], kind: type[T]) -> Iterator[T]:
    def read(key: str) -> T | None:
        with suppress(Missing):
            return documents.read(store, key, kind)
        return None

    return filter(None, map_ahead(read, names, 8))
