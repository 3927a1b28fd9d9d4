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
    """Renews a claimed lease from a thread, and publishes the task's progress in it."""

    def __init__(self, broker: Broker, lease: Lease) -> None:
        self._broker, self._lease = broker, lease
        self._taken_over, self._began = False, time.monotonic()
        self._renew_limit = math.inf
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._keep_renewing, daemon=True)
        self._thread.start()

    @property
    def lease(self) -> Lease:
        """The lease's current state, with the time since it was taken."""
        return replace(self._lease, seconds=time.monotonic() - self._began)

    def progress(self, images: int, memory: int) -> None:
        """Record the number of images done and the bytes of memory in use, for the next renewal.

        Raises `Abandoned` if the lease expired and another worker has taken the task.
        """
        self._lease = replace(self._lease, images=images, memory=memory, waiting_reason=None)
        if self._taken_over:
            raise Abandoned("another worker has taken it over")

    def update(self, **changes: Any) -> None:
        """Change fields of the `Lease`, and publish them at once."""
        self._lease = replace(self._lease, **changes)
        self._renew()

    def set_storing(self, time_limit: float) -> None:
        """Mark the shard as computed and being uploaded.

        Celery's time limit does not cover the upload. So renewals stop `time_limit` seconds after
        the lease was taken, and it then expires.
        """
        self._renew_limit = time_limit
        self.update(storing=True, preparing=False)

    def release(self) -> None:
        """Stop renewing the lease, and release it."""
        self._stop.set()
        self._thread.join()
        with suppress(Unavailable):  # without Redis, it expires by itself
            self._broker.release(self.lease.task, self.lease.worker)

    def _keep_renewing(self) -> None:
        while not self._stop.wait(HEARTBEAT_SECONDS) and self.lease.seconds < self._renew_limit:
            self._renew()

    def _renew(self) -> None:
        if self._stop.is_set():
            return
        with suppress(Unavailable):  # the work goes on without Redis
            self._taken_over = self._broker.claim(self.lease) is None
