"""Holding a lease for as long as a task runs."""

import math
import threading
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from fidfleet_storage.errors import Unavailable
from fidfleet_workers.fleet.broker import Broker
from fidfleet_workers.fleet.state import Lease

HEARTBEAT_SECONDS = 1.0


class Abandoned(Exception):
    """The task is no longer wanted from this worker."""


class HeldLease:
    """Renews a claimed lease from a thread, and through it tells others how the task is going."""

    def __init__(self, broker: Broker, lease: Lease) -> None:
        self._broker, self._lease = broker, lease
        self._taken_over, self._began = False, time.monotonic()
        self._longest = math.inf
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._keep_renewing, daemon=True)
        self._thread.start()

    @property
    def lease(self) -> Lease:
        return replace(self._lease, seconds=time.monotonic() - self._began)

    def progress(self, images: int, memory: int) -> None:
        """Raise `Abandoned` if the lease lapsed and another worker has taken the task."""
        self._lease = replace(self._lease, images=images, memory=memory, trouble=None)
        if self._taken_over:
            raise Abandoned("another worker has taken it over")

    def update(self, **changes: Any) -> None:
        """Change fields of the `Lease`, and publish them at once."""
        self._lease = replace(self._lease, **changes)
        self._renew()

    def set_storing(self, time_limit: float) -> None:
        """Celery no longer times the task, so past its limit the lease is left to lapse."""
        self._longest = time_limit
        self.update(storing=True, preparing=False)

    def release(self) -> None:
        self._stop.set()
        self._thread.join()
        with suppress(Unavailable):  # then it lapses by itself
            self._broker.release(self.lease.task, self.lease.worker)

    def _keep_renewing(self) -> None:
        while not self._stop.wait(HEARTBEAT_SECONDS) and self.lease.seconds < self._longest:
            self._renew()

    def _renew(self) -> None:
        if self._stop.is_set():
            return
        with suppress(Unavailable):  # the work goes on without Redis
            self._taken_over = self._broker.claim(self.lease) is None
