"""A lock in the store, for commands that may have no Redis.

Its holder keeps writing objects with rising numbers, and put-if-absent decides who gets the
next. Others take over when they have watched the number stand still, so clocks do not matter.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fidfleet_storage import documents, keys
from fidfleet_storage.errors import FidfleetError
from fidfleet_storage.store import Store

_POLL_SECONDS = 0.5


@contextmanager
def locked(store: Store, name: str, lapse_seconds: float) -> Iterator[None]:
    prefix = f"{keys.LOCKS}{name}/"
    while True:
        number = wait_until_free(store, name, lapse_seconds) + 1
        if _write(store, prefix, number):
            if _latest(store, prefix) == number:
                break
            store.delete(_key(prefix, number))  # the holder had already left that number behind
    stop = threading.Event()

    def renew() -> None:
        nonlocal number
        while not stop.wait(lapse_seconds / 6):
            with suppress(FidfleetError):
                if not _write(store, prefix, number + 1):
                    return  # it lapsed, and is another's now
                number += 1
                store.delete(_key(prefix, number - 1))

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        stop.set()
        renewer.join()
        with suppress(FidfleetError):
            for key in store.keys(prefix):
                if key <= _key(prefix, number):
                    store.delete(key)


def wait_until_free(store: Store, name: str, lapse_seconds: float) -> int:
    """Returns the number at which a dead holder stopped, or 0."""
    seen, since = 0, 0.0
    while latest := _latest(store, f"{keys.LOCKS}{name}/"):
        if latest != seen:
            seen, since = latest, time.monotonic()
        elif time.monotonic() - since > lapse_seconds:
            return latest
        time.sleep(_POLL_SECONDS)
    return 0


def _key(prefix: str, number: int) -> str:
    return f"{prefix}{number:012d}"


def _write(store: Store, prefix: str, number: int) -> bool:
    return documents.write(store, _key(prefix, number), time.time())


def _latest(store: Store, prefix: str) -> int:
    return max((int(key.removeprefix(prefix)) for key in store.keys(prefix)), default=0)
