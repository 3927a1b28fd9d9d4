"""One pass over what the store says of a round, in steps that are each a few requests long."""

import time
from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from fidfleet_storage.formats import documents, keys
from fidfleet_storage.formats.layout import list_keys
from fidfleet_storage.prefetch import prefetch_map
from fidfleet_storage.records.job import Event, Round, ShardWork
from fidfleet_storage.repositories.joblog import JobLog
from fidfleet_storage.repositories.shard_lookup import ShardLookup

_EVENTS_IN_A_STEP = 24


@dataclass
class Findings:
    """What some steps have shown.

    Attributes:
        events: By key, the events that had not been read before.
        shards: By id, the time at which each was stored, or None if it is unfinished.
        has_result: Whether the result is stored. It is looked for only once no shard is left.
    """

    events: dict[str, Event] = field(default_factory=dict)
    shards: dict[str, float | None] = field(default_factory=dict)
    has_result: bool = False


class StoreCheck:
    """Reads a round's new events, then looks up some shards, and then looks for the result.

    Events come first, so that no damage can fall between them and the shards. It shares nothing
    that changes, so `step` may run in another thread. After an error, start another check.

    Attributes:
        is_done: Whether there are no more steps.
    """

    def __init__(
        self, log: JobLog, round_: Round, known: Container[str], work: Mapping[str, ShardWork]
    ) -> None:
        """`known` holds the keys of the events that have been read already."""
        self._store, self._round, self._known = log.store, round_, known
        self._lookup = ShardLookup(log.store, work)
        self._unread: list[str] | None = None
        self._requests, self._found_missing, self.is_done = 0, False, False

    @property
    def requests(self) -> int:
        """The number that it has made."""
        return self._requests + self._lookup.requests

    def step(self, threads: int, seconds: float = 0) -> Findings:
        """Take one step, and then more for up to `seconds`."""
        found, deadline = Findings(), time.monotonic() + seconds
        while not self.is_done:
            found.events |= self._read_events(threads)
            if not self._unread:
                found.shards |= (shards := self._lookup.step(threads))
                self._found_missing |= None in shards.values()
                if self._lookup.is_done:
                    result = keys.result(self._round.job)
                    found.has_result = not self._found_missing and self._store.exists(result)
                    self._requests, self.is_done = self._requests + 1, True
            if time.monotonic() >= deadline:
                break
        return found

    def _read_events(self, threads: int) -> dict[str, Event]:
        if self._unread is None:
            listed = list_keys(self._store, keys.events(self._round))
            self._unread = [key for key in listed if key not in self._known]
            self._requests += 1
        batch, self._unread = self._unread[:_EVENTS_IN_A_STEP], self._unread[_EVENTS_IN_A_STEP:]
        self._requests += len(batch)
        read = prefetch_map(lambda key: documents.find(self._store, key, Event), batch, threads)
        return {key: event for key, event in zip(batch, read, strict=True) if event}
