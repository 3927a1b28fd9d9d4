"""A lock in the store, for commands that may have no Redis.

Its holder keeps writing objects with rising numbers, and put-if-absent decides who gets the
next. Others take over when they have watched the number stand still, so clocks do not matter.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import FidfleetError
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.formats.layout import list_keys

_POLL_SECONDS = 0.5


class Lock:
    """A lock that has been taken. It lapses if its process is paused, or cannot reach the store."""

    def __init__(self, store: Store, name: str, lapse_seconds: float) -> None:
        """Wait until the lock is free, and take it."""
        self._store, self._name, self._prefix = store, name, f"{keys.LOCKS}{name}/"
        self._lapse_seconds, self._lost = lapse_seconds, False
        while True:
            self._number = wait_until_free(store, name, lapse_seconds) + 1
            self._renewed, own = _now(), self._key(self._number)
            if documents.write(store, own, time.time()):
                if _latest(store, name) == self._number:
                    return
                store.delete(own)  # another holder is already past this number

    def check(self) -> None:
        """Call this before each step that needs the lock. Raises unless it is surely still held."""
        if not self._is_held():
            raise FidfleetError(
                f"This command was paused or cut off for so long that it lost its lock "
                f"({self._name}), and has stopped. Run it again."
            )

    def renew(self) -> None:
        if not self._is_held():
            return
        now, own, following = _now(), self._key(self._number), self._key(self._number + 1)
        if not documents.write(self._store, following, time.time()):
            self._lost = True
        elif list_keys(self._store, self._prefix)[-2:] != [own, following]:
            self._lost = True  # another has held it since, and has cleared its own numbers away
            self._store.delete(following)
        elif self._is_held():
            self._number, self._renewed = self._number + 1, now
            self._store.delete(own)

    def release(self) -> None:
        for key in list_keys(self._store, self._prefix) if self._is_held() else ():
            if key <= self._key(self._number):
                self._store.delete(key)

    def _is_held(self) -> bool:
        # The margin is the time that a step has to finish, once it has been allowed.
        silence = max(now - then for now, then in zip(_now(), self._renewed, strict=True))
        self._lost |= silence > self._lapse_seconds * 2 / 3
        return not self._lost

    def _key(self, number: int) -> str:
        return f"{self._prefix}{number:012d}"


@contextmanager
def locked(store: Store, name: str, lapse_seconds: float) -> Iterator[Lock]:
    lock, stop = Lock(store, name, lapse_seconds), threading.Event()

    def keep_renewing() -> None:
        while not stop.wait(lapse_seconds / 6):
            with suppress(FidfleetError):
                lock.renew()

    renewer = threading.Thread(target=keep_renewing, daemon=True)
    renewer.start()
    try:
        yield lock
    finally:
        stop.set()
        renewer.join()
        with suppress(FidfleetError):
            lock.release()


def wait_until_free(store: Store, name: str, lapse_seconds: float) -> int:
    """Returns the number at which a dead holder stopped, or 0."""
    seen, since = 0, 0.0
    while latest := _latest(store, name):
        if latest != seen:
            seen, since = latest, time.monotonic()
        elif time.monotonic() - since > lapse_seconds:
            return latest
        time.sleep(_POLL_SECONDS)
    return 0


def _now() -> tuple[float, float]:
    """By two clocks, because the monotonic one stands still while a machine sleeps."""
    return time.monotonic(), time.time()


def _latest(store: Store, name: str) -> int:
    prefix = f"{keys.LOCKS}{name}/"
    return max((int(key.removeprefix(prefix)) for key in list_keys(store, prefix)), default=0)
