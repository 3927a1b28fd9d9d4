"""Drops the scatter matrices from stored partials. Readers then sum the features instead.

This is the one place where an object is overwritten. The swap is atomic and both versions hold the
same features, so a reader or a crash finds a whole partial at every moment.
"""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import Missing, Unreadable
from fidfleet_storage.formats import hdf5, keys
from fidfleet_storage.locks.gc_holds import gc_lock
from fidfleet_storage.locks.lock import Lock
from fidfleet_storage.records.job import Job
from fidfleet_storage.records.objects import StoredObject
from fidfleet_storage.repositories.inventory import subject_of
from fidfleet_storage.repositories.needs import NeedsReader
from fidfleet_storage.repositories.outputs import StoredOutput, without_scatter

_THREADS = 4
_TURN_SECONDS = 15  # new commands wait for gc's lock, so it is given up this often
_PAUSE_SECONDS = 1  # long enough for all of them to see that it is free


def find_scatters(
    store: Store, objects: Iterable[StoredObject], jobs: Iterable[Job]
) -> dict[StoredObject, int]:
    """Return those of the `objects` that are the `jobs`' partials with a scatter, and its bytes.

    It goes by their sizes, and reads just one partial of each protocol and layer, for its width.
    """
    counts = {
        key: work.shard.count
        for job in jobs
        for shard, work in job.work().items()
        for output in work.outputs
        if output.protocol
        for key in keys.usable_outputs(shard, output, work.precision)
    }
    widths, scatters = dict[str, int](), {}
    for found in sorted((o for o in objects if o.key in counts), key=lambda o: o.size):
        name = found.key.rpartition("/")[2]
        with suppress(Missing, Unreadable):
            if name not in widths:
                with hdf5.read(store, found.key) as file:
                    widths[name] = len(file["mean"])
            width = widths[name]
            features, triangle = 4 * counts[found.key] * width, 8 * width * (width + 1) // 2
            if found.size > features + triangle:
                scatters[found] = triangle
    return scatters


def compact(reader: NeedsReader, partials: Iterable[StoredObject]) -> dict[StoredObject, int]:
    """Drop the scatters of some partials, and return the bytes that each has shrunk by.

    The caller must not have gc's lock. Shards that a command or an open job needs are skipped:
    --recompute may be replacing their features, and the old ones must not be written back.
    """
    left, freed = deque(partials), dict[StoredObject, int]()
    while left:
        with gc_lock(reader.store) as lock, ThreadPoolExecutor(_THREADS) as pool:
            at_work = reader.at_work()
            if at_work.unreadable:
                break
            busy = set().union(*at_work.by_keeper.values())
            for batch in _one_turn(left):
                idle = [each for each in batch if subject_of(each.key) not in busy]
                sizes = pool.map(partial(_drop_scatter, reader.store, lock), idle)
                freed |= {each: size for each, size in zip(idle, sizes, strict=True) if size}
        if left:
            time.sleep(_PAUSE_SECONDS)
    return freed


def _one_turn(left: deque[StoredObject]) -> Iterator[list[StoredObject]]:
    """Take batches from `left` until it is empty, or the turn is over."""
    ends = time.monotonic() + _TURN_SECONDS
    while left:
        yield [left.popleft() for _ in range(min(len(left), 2 * _THREADS))]
        if time.monotonic() >= ends:
            return


def _drop_scatter(store: Store, lock: Lock, found: StoredObject) -> int:
    try:
        file = hdf5.read(store, found.key)
    except (Missing, Unreadable):  # a damaged partial must not get a new, valid checksum
        return 0
    with file:
        if not (stored := StoredOutput(file)).has_scatter:
            return 0
        data = without_scatter(found.key, stored)
    lock.check()
    store.replace(found.key, data)
    return found.size - len(data)
