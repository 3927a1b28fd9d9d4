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

_Moment = tuple[float, float]


class Lock:
    """A lock that has been taken. It lapses if its process is paused, or cannot reach the store."""

    def __init__(
        self, store: Store, name: str, number: int, seconds: float, since: _Moment
    ) -> None:
        self._store, self._name, self._prefix = store, name, f"{keys.LOCKS}{name}/"
        self._number, self._lapse_seconds, self._renewed = number, seconds, since
        self._lost = False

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
        now, own, following = _now(), self._key(0), self._key(1)
        if not _write(self._store, following):
            self._lost = True
        elif list_keys(self._store, self._prefix)[-2:] != [own, following]:
            self._lost = True  # another has held it since, and has cleared its own numbers away
            self._store.delete(following)
        elif self._is_held():
            self._number, self._renewed = self._number + 1, now
            self._store.delete(own)

    def release(self) -> None:
        for key in list_keys(self._store, self._prefix) if self._is_held() else ():
            if key <= self._key(0):
                self._store.delete(key)

    def _is_held(self) -> bool:
        # The margin is the time that a step has to finish, once it has been allowed.
        silence = max(now - then for now, then in zip(_now(), self._renewed, strict=True))
        self._lost |= silence > self._lapse_seconds * 2 / 3
        return not self._lost

    def _key(self, ahead: int) -> str:
        return _key(self._prefix, self._number + ahead)


@contextmanager
def locked(store: Store, name: str, lapse_seconds: float) -> Iterator[Lock]:
    prefix = f"{keys.LOCKS}{name}/"
    while True:
        number, since = wait_until_free(store, name, lapse_seconds) + 1, _now()
        if _write(store, _key(prefix, number)):
            if _latest(store, prefix) == number:
                break
            store.delete(_key(prefix, number))  # the holder had already left that number behind
    lock, stop = Lock(store, name, number, lapse_seconds, since), threading.Event()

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
    while latest := _latest(store, f"{keys.LOCKS}{name}/"):
        if latest != seen:
            seen, since = latest, time.monotonic()
        elif time.monotonic() - since > lapse_seconds:
            return latest
        time.sleep(_POLL_SECONDS)
    return 0


def _key(prefix: str, number: int) -> str:
    return f"{prefix}{number:012d}"


def _now() -> _Moment:
    """By two clocks, because the monotonic one stands still while a machine sleeps."""
    return time.monotonic(), time.time()


def _write(store: Store, key: str) -> bool:
    return documents.write(store, key, time.time())


def _latest(store: Store, prefix: str) -> int:
    return max((int(key.removeprefix(prefix)) for key in list_keys(store, prefix)), default=0)
