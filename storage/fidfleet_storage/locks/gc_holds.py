"""Keeps garbage collection (gc) from deleting what a running command needs.

A command writes its hold and then checks gc's lock, while gc takes its lock and then checks for
holds. So either gc sees the hold, or the command waits until gc is done.
"""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import FidfleetError
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.locks.lock import Lock, locked, wait_until_free
from fidfleet_storage.records.job import GcHold, Job
from fidfleet_storage.records.objects import UploadHold

HOLD_SECONDS = 7 * 86_400  # an older hold is assumed to belong to a killed command
_GC, _LAPSE_SECONDS = "gc", 60


def hold(store: Store, job: Job) -> AbstractContextManager[None]:
    """Protect a job's objects from gc during the block, first waiting for any running gc."""
    return _holding(store, keys.GC_HOLDS, GcHold(job))


def hold_uploads(store: Store, digests: Iterable[str]) -> AbstractContextManager[None]:
    """Like `hold`, for some bundles that are about to be uploaded."""
    return _holding(store, keys.UPLOAD_HOLDS, UploadHold(tuple(digests)))


@contextmanager
def _holding(store: Store, prefix: str, record: GcHold | UploadHold) -> Iterator[None]:
    key = prefix + uuid.uuid4().hex
    documents.write(store, key, record)
    try:
        if wait_until_free(store, _GC, _LAPSE_SECONDS):
            with gc_lock(store):  # clears a dead gc's lock, so that later commands need not wait
                pass
        yield
    finally:
        with suppress(FidfleetError):
            store.delete(key)


def gc_lock(store: Store) -> AbstractContextManager[Lock]:
    """Return a context manager that holds the lock under which gc runs."""
    return locked(store, _GC, _LAPSE_SECONDS)
