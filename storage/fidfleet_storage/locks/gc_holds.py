"""How a running command and gc keep out of each other's way.

A command writes its pin and then looks for gc's lock. Gc takes its lock and then looks for pins.
So either gc sees the pin, or the command waits until gc is done.
"""

import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import FidfleetError
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.locks.lock import Lock, locked, wait_until_free
from fidfleet_storage.records.job import GcHold, Job

HOLD_SECONDS = 7 * 86_400  # after which a pin is taken to be that of a killed command
_GC, _LAPSE_SECONDS = "gc", 60


@contextmanager
def hold(store: Store, job: Job | None) -> Iterator[None]:
    key = keys.GC_HOLDS + uuid.uuid4().hex
    documents.write(store, key, GcHold(job))
    try:
        if wait_until_free(store, _GC, _LAPSE_SECONDS):
            with gc_lock(store):  # clears a dead gc's lock, so that the next need not wait
                pass
        yield
    finally:
        with suppress(FidfleetError):
            store.delete(key)


def gc_lock(store: Store) -> AbstractContextManager[Lock]:
    return locked(store, _GC, _LAPSE_SECONDS)
