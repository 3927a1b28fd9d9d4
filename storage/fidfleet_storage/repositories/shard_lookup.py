"""Finds out which shards are stored, with few requests."""

from collections.abc import Container, Iterable, Mapping

from fidfleet_storage.backends.store import Store
from fidfleet_storage.formats import keys
from fidfleet_storage.prefetch import prefetch_map
from fidfleet_storage.records.job import ShardWork
from fidfleet_storage.records.objects import StoredObject
from fidfleet_storage.records.sets import Output

SMALL_JOB = 256  # the most shards that are looked up before a job is submitted to a fleet

_BATCH = 32  # shards that one step looks up with a request each
_FEWEST_FOR_A_SCAN = 128  # a page of 1,000 keys takes as long to parse as dozens of small requests


def missing_outputs(store: Store, work: ShardWork) -> tuple[Output, ...]:
    """Return the outputs that a shard still lacks, with one request. If none, it is done."""
    return missing_among(store.keys(keys.shard(work.shard.id)), work)


def missing_among(present: Container[str], work: ShardWork) -> tuple[Output, ...]:
    """Return the outputs of a shard whose keys are not `present`."""
    return tuple(out for out in work.outputs if not _stored_key(present, work, out))


class ShardLookup:
    """Looks up the shards of a job, some at each `step`.

    One page of the store's listing answers for every shard whose id falls within it. That is the
    cheaper way unless the store is far larger than the job, and then each shard gets a request.

    Attributes:
        requests: How many it has made.
    """

    def __init__(self, store: Store, work: Mapping[str, ShardWork]) -> None:
        self._store, self.requests = store, 0
        self._work = {keys.shard(shard): each for shard, each in work.items()}
        self._left = sorted(self._work)
        self._is_scanning = len(work) >= _FEWEST_FOR_A_SCAN

    @property
    def is_done(self) -> bool:
        """Whether every shard has been looked up."""
        return not self._left

    def step(self, threads: int = 8) -> dict[str, float | None]:
        """Look up more shards. Return by id the store's time for each, or None if it is unfinished.

        If this raises, the next call tries the same shards again.
        """
        if self._is_scanning and self._left:
            found = self._store.scan(self._left)
            self._is_scanning = len(found) >= _BATCH
            self.requests += 1
        else:
            batch = self._left[:_BATCH]
            listings = prefetch_map(lambda p: list(self._store.objects(p)), batch, threads)
            found = dict(zip(batch, listings, strict=True))
            self.requests += len(batch)
        del self._left[: len(found)]
        return {self._work[p].shard.id: _stored_at(self._work[p], found[p]) for p in found}


def stored_times(store: Store, work: Mapping[str, ShardWork]) -> dict[str, float | None]:
    """Look up every shard, and return what `ShardLookup.step` does."""
    lookup, found = ShardLookup(store, work), dict[str, float | None]()
    while not lookup.is_done:
        found |= lookup.step()
    return found


def unfinished(store: Store, work: Mapping[str, ShardWork]) -> list[str]:
    """Return the ids of the shards that are not done, in order."""
    times = stored_times(store, work)
    return [shard for shard in work if times[shard] is None]


def _stored_at(work: ShardWork, listed: Iterable[StoredObject]) -> float | None:
    times = {each.key: each.modified for each in listed}
    found = [key for output in work.outputs if (key := _stored_key(times, work, output))]
    return max(times[key] for key in found) if len(found) == len(work.outputs) else None


def _stored_key(present: Container[str], work: ShardWork, output: Output) -> str | None:
    usable = keys.usable_outputs(work.shard.id, output, work.precision)
    return next((key for key in usable if key in present), None)
