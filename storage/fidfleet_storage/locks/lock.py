"""A lock in the store, for commands that may have no Redis.

The holder renews it by writing objects with increasing numbers, and put-if-absent decides who gets
each number. Another process takes over once it has seen the number stay the same for the lock's
lifetime, so the machines' clocks need not agree.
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
    """A held lock. It expires if its process is paused, or cannot reach the store.

    Use `locked`, which also renews and releases it.
    """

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
        """Raise unless the lock is certainly still held. Call it before each step that needs it."""
        if not self._is_held():
            raise FidfleetError(
                "This command was paused or disconnected from the store for so long that it "
                f"lost its lock ({self._name}), and has stopped. Run it again."
            )

    def renew(self) -> None:
        """Extend the lock by writing the next number, or mark it as lost if another has it."""
        if not self._is_held():
            return
        now, own, following = _now(), self._key(self._number), self._key(self._number + 1)
        if not documents.write(self._store, following, time.time()):
            self._lost = True
        elif list_keys(self._store, self._prefix)[-2:] != [own, following]:
            self._lost = True  # another process has taken and released it in the meantime
            self._store.delete(following)
        elif self._is_held():
            self._number, self._renewed = self._number + 1, now
            self._store.delete(own)

    def release(self) -> None:
        """Delete the lock's objects, unless it has been lost."""
        for key in list_keys(self._store, self._prefix) if self._is_held() else ():
            if key <= self._key(self._number):
                self._store.delete(key)

    def _is_held(self) -> bool:
        # Give up a third early, so that a step that has passed `check` has time to finish.
        since_renewal = max(now - then for now, then in zip(_now(), self._renewed, strict=True))
        self._lost |= since_renewal > self._lapse_seconds * 2 / 3
        return not self._lost

    def _key(self, number: int) -> str:
        return f"{self._prefix}{number:012d}"


@contextmanager
def locked(store: Store, name: str, lapse_seconds: float) -> Iterator[Lock]:
    """Hold the lock `name` during the block, renewing it from a thread.

    It waits for any other holder, and takes over from one that has not renewed for `lapse_seconds`.
    """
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
    """Wait until a lock is released, or has not been renewed for `lapse_seconds`.

    Returns 0 if it is free, or else the last number that its dead holder wrote.
    """
    seen, since = 0, 0.0
    while latest := _latest(store, name):
        if latest != seen:
            seen, since = latest, time.monotonic()
        elif time.monotonic() - since > lapse_seconds:
            return latest
        time.sleep(_POLL_SECONDS)
    return 0


def _now() -> tuple[float, float]:
    """Read both clocks, because the monotonic one stops while a machine is suspended."""
    return time.monotonic(), time.time()


def _latest(store: Store, name: str) -> int:
    prefix = f"{keys.LOCKS}{name}/"
    return max((int(key.removeprefix(prefix)) for key in list_keys(store, prefix)), default=0)
