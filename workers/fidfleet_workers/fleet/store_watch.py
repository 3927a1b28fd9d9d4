"""Sets a worker aside for as long as it cannot use the store."""

import logging
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from fidfleet_storage.backends.retrying import RetryingStore, RetryPolicy
from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import FidfleetError, Unavailable, WorkerUnusable
from fidfleet_storage.formats import keys
from fidfleet_workers.fleet.broker import Broker
from fidfleet_workers.fleet.state import HEARTBEAT_SECONDS, Trouble

T = TypeVar("T")

log = logging.getLogger(__name__)

_OUTAGE_SECONDS = 600
_PROBE_SECONDS = 5
_SLOWEST_UPLOAD = 2e6  # bytes a second


@dataclass(eq=False)
class _Call:
    """One use of the store, with its retries. Past its `deadline`, the worker is set aside."""

    deadline: float
    cause: str


class StoreWatch:
    """Watches a worker's calls to the store, from a thread, since a call may never return.

    Attributes:
        answered: The monotonic time at which a call last succeeded.
        is_suspect: Whether a call has failed for good since the last `probe`.
    """

    def __init__(self, store: Store, broker: Broker, worker: str) -> None:
        self._store, self._broker, self._worker = store, broker, worker
        self._calls: list[_Call] = []
        self._failure: str | None = None  # of the last probe
        self._published: Trouble | None = None
        self.answered, self.is_suspect = 0.0, False
        threading.Thread(target=self._keep_publishing, daemon=True).start()

    def store(
        self, on_wait: Callable[[str], None], seconds: float = _OUTAGE_SECONDS, upload: int = 0
    ) -> Store:
        """Return the store, watched, and retried for `seconds`. `on_wait` is told of each retry.

        `upload` is the most bytes that one call will write, for which it is allowed more time.
        """
        allowed = 2 * self._broker.lease_seconds + upload / _SLOWEST_UPLOAD
        return RetryingStore(
            self._store, _WatchedRetries(seconds, on_wait, watcher=self, allowed=allowed)
        )

    def probe(self) -> bool:
        """Return whether the store works now. If not, set the worker aside until it does."""
        self._failure = self._try_store()
        if self._failure:
            self._publish()
            threading.Thread(target=self._keep_probing, daemon=True).start()
        return self._failure is None

    def watch(self, attempt: Callable[[], T], retry: RetryPolicy, allowed: float) -> T:
        """Call `attempt` under `retry`, and set the worker aside after `allowed` seconds."""
        call = _Call(time.monotonic() + allowed, f"{self._store.url} does not answer it.")

        def on_wait(cause: str) -> None:
            call.cause = cause
            retry.on_wait(cause)

        self._calls.append(call)
        try:
            result = RetryPolicy(retry.seconds, on_wait)(attempt)
        except (Unavailable, WorkerUnusable):
            self.is_suspect = True
            raise
        finally:
            self._calls.remove(call)
        self.answered = time.monotonic()
        return result

    def _try_store(self) -> str | None:
        store, key = self.store(lambda cause: None, seconds=0), keys.PROBES + uuid.uuid4().hex
        try:
            store.create(key, b"probe")
            store.keys(key)
            store.get(key)
            store.delete(key)
        except FidfleetError as error:
            return str(error)
        finally:
            self.is_suspect = False
        return None

    def _keep_probing(self) -> None:
        while self._failure:
            time.sleep(_PROBE_SECONDS)
            self._failure = self._try_store()

    def _keep_publishing(self) -> None:
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            self._publish()

    def _publish(self) -> None:
        overdue = (call.cause for call in list(self._calls) if call.deadline < time.monotonic())
        cause, before = self._failure or next(overdue, None), self._published
        with suppress(Unavailable):
            if cause:
                self._published = Trouble("store", cause)
                self._broker.set_aside(self._worker, self._published, self._broker.lease_seconds)
                if not before:
                    log.warning("Set aside until the store works again: %s", cause)
            elif before:
                self._broker.set_aside(self._worker, before, 0)
                self._published = None
                log.info("The store works again")


@dataclass(frozen=True, kw_only=True)
class _WatchedRetries(RetryPolicy):
    """A retry policy whose calls a `StoreWatch` sees."""

    watcher: StoreWatch
    allowed: float

    def __call__(self, attempt: Callable[[], T]) -> T:
        return self.watcher.watch(attempt, self, self.allowed)
