"""The loop that sends the tasks of every open job to workers.

Any number of dispatchers may run. They elect a leader through Redis, and only the leader reads the
store and sends tasks. The others make one request to Redis a second.
"""

import logging
import math
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from fidfleet.workspace import Workspace
from fidfleet_storage.errors import Unavailable
from fidfleet_workers.fleet.state import HEARTBEAT_SECONDS

if TYPE_CHECKING:
    from fidfleet.dispatch.leader import Leader

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.05
_STANDBY_SECONDS = 1.0
_REST_FACTOR = 2  # it rests this many times as long as a tick took, up to `_STANDBY_SECONDS`


class Dispatcher:
    """Stands for election, and does a `Leader`'s work for as long as it wins.

    Attributes:
        outage: Why it cannot use the broker, or as the leader the store, if that is so.
    """

    def __init__(self, workspace: Workspace, warn: Callable[[str], None] = log.warning) -> None:
        """`warn` is told of each outage of the store or the broker, once."""
        self._workspace, self._broker, self._warn = workspace, workspace.broker, warn
        self._name, self._term = uuid.uuid4().hex, workspace.broker.lease_seconds / 3
        self._leader: Leader | None = None
        self.outage: str | None = None
        self._has_seen_leader = False
        self._lost_at = self._stands_again_at = self._sends_again_at = -math.inf
        self._elected_at = 0.0

    def tick(self) -> float:
        """Do the work that is due, and return the number of seconds until the next call."""
        began = time.monotonic()
        try:
            if leader := self._elect():
                leader.tick(may_send=time.monotonic() > self._sends_again_at)
                self._note(leader.backlog.outage)
                self._resign_if_cut_off(leader)
                rest = _REST_FACTOR * (time.monotonic() - began)
                return min(max(_TICK_SECONDS, rest), _STANDBY_SECONDS, self._term / 4)
        except Unavailable as error:
            self._note(str(error))
            self._sends_again_at = math.inf
        return _STANDBY_SECONDS

    def run(self, stop: threading.Event) -> None:
        """Call `tick` until `stop` is set or this is interrupted, and then resign."""
        try:
            while not stop.wait(self.tick()):
                pass
        finally:
            if self._leader:
                self._resign()
                self._leader.close()

    def _elect(self) -> "Leader | None":
        now = time.monotonic()
        if now < self._stands_again_at:
            return None
        # After a wipe the last leader goes first, since it still knows the jobs.
        may_be_first = now - self._lost_at > self._term
        outcome = self._broker.elect_leader(self._name, self._term, may_be_first)
        if (outcome == "first" and self._has_seen_leader) or self._sends_again_at == math.inf:
            # Until the workers have renewed their leases, their tasks would look lost.
            self._sends_again_at = time.monotonic() + 2.5 * HEARTBEAT_SECONDS
        self._has_seen_leader = True
        if outcome == "lost":
            self._lost_at, self.outage = now, None
        if outcome in ("lost", "vacant"):
            if self._leader:  # it will miss reports, so what it knows is of no more use
                self._leader.close()
            self._leader = None
        elif self._leader is None:
            from fidfleet.dispatch.leader import Leader  # Celery is slow to import

            self._leader = Leader(self._workspace, self._name, self._term)
            self._elected_at = time.monotonic()
        return self._leader

    def _resign_if_cut_off(self, leader: "Leader") -> None:
        """Without the store it cannot see new jobs, and another dispatcher may be able to."""
        now = time.monotonic()
        if now - max(leader.backlog.answered_at, self._elected_at) > self._broker.lease_seconds:
            self._resign()
            self._stands_again_at = self._elected_at = now + 2 * _STANDBY_SECONDS

    def _resign(self) -> None:
        with suppress(Unavailable):
            self._broker.elect_leader(self._name, 0, may_be_first=False)

    def _note(self, outage: str | None) -> None:
        if outage and outage != self.outage:
            self._warn(outage)
        self.outage = outage
