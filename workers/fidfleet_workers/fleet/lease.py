"""Holding a lease for as long as a task runs."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from fidfleet_storage.errors import Unavailable
from fidfleet_storage.records.job import Event
from fidfleet_workers.fleet.broker import Broker
from fidfleet_workers.fleet.state import HEARTBEAT_SECONDS, Lease, Report


class Abandoned(Exception):
    """The task is no longer wanted from this worker."""


class HeldLease:
    """Renews a claimed lease from a thread, and publishes the task's progress in it."""

    def __init__(self, broker: Broker, lease: Lease, store_answered: Callable[[], float]) -> None:
        """`store_answered` gives the monotonic time of the store's last reply, as progress too."""
        self._broker, self._lease, self._store_answered = broker, lease, store_answered
        self._began = self._progressed = self._waited = time.monotonic()
        self._is_revoked = False
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._keep_renewing, daemon=True)
        self._thread.start()

    @property
    def lease(self) -> Lease:
        """The lease's current state."""
        now, answered = time.monotonic(), self._store_answered()
        return replace(
            self._lease,
            seconds=now - self._began,
            quiet_seconds=now - max(self._progressed, answered),
            revoked=self._is_revoked,
            waiting_reason=self._lease.waiting_reason if self._waited >= answered else None,
        )

    def progress(self, images: int, memory: int) -> None:
        """Record the images done and the bytes of memory in use, and then `check`."""
        self._lease = replace(self._lease, images=images, memory=memory, waiting_reason=None)
        self._progressed = time.monotonic()
        self.check()

    def wait(self, cause: str) -> None:
        """Publish the outage that the task is waiting out, until the store next answers."""
        self._waited = time.monotonic()
        self.update(waiting_reason=cause)

    def check(self) -> None:
        """Raise `Abandoned` if the dispatcher has revoked the task."""
        if self._is_revoked:
            raise Abandoned("another worker has done it, or its job has ended")

    def update(self, **changes: Any) -> None:
        """Change fields of the `Lease`, and publish them at once."""
        self._lease, self._progressed = replace(self._lease, **changes), time.monotonic()
        self._renew()

    def release(self, is_stored: bool, events: Sequence[Event], is_closed: bool) -> None:
        """Stop renewing the lease, release it, and report the outcome to the dispatcher."""
        self._stop.set()
        self._thread.join()
        with suppress(Unavailable):  # without Redis, it lapses, and the task is sent again
            self._broker.report(Report(self.lease, is_stored, tuple(events), is_closed))

    def _keep_renewing(self) -> None:
        while not self._stop.wait(HEARTBEAT_SECONDS):
            self._renew()
            # Before its first image, it may only be slow to load a model, and would never get to.
            if self._is_revoked and self._lease.images and not self._lease.storing:
                self._exit_if_stalled()

    def _renew(self) -> None:
        if not self._stop.is_set():
            with suppress(Unavailable):  # the work goes on without Redis
                self._is_revoked |= self._broker.renew(self.lease)

    def _exit_if_stalled(self) -> None:
        """A stalled task never calls `check`, so only ending the process can stop it."""
        with suppress(Unavailable):
            if "stalled" in self._broker.troubles_of(self._lease.worker):
                cause = f"It made no progress for {self.lease.quiet_seconds:.0f} s"
                self.update(stalled=True, crash=cause)
                os._exit(1)
