"""Everything that fidfleet keeps in Redis, apart from what Celery puts there.

Most of it is in a few hashes, so that one request reads the whole fleet. A value that must be
renewed starts with its deadline, by the server's clock.

    workers    worker               -> deadline, WorkerInfo
    troubles   worker, kind         -> deadline, Trouble
    sent       worker, Task         -> when it was put on that worker's queue
    leases     worker, task id      -> deadline, Lease
    revoked    worker, task id      -> 1
    last       worker               -> Lease
    reports    a list of Report, which the leader takes
    leader     deadline, dispatcher
    summary    the leader's account of the open jobs
    totals     counters
"""

import json
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal, TypeVar, get_args

from fidfleet_storage.digest import canonical
from fidfleet_storage.errors import redact
from fidfleet_storage.formats.documents import parse
from fidfleet_workers.fleet.connection import connect
from fidfleet_workers.fleet.state import (
    DURATION_BUCKETS,
    Fleet,
    Lease,
    Report,
    Task,
    Totals,
    Trouble,
    TroubleKind,
    Worker,
    WorkerInfo,
)

T = TypeVar("T")

Election = Literal["won", "first", "lost", "vacant"]
"""With "first", Redis had no record of any leader, so it is new or has been wiped. "vacant" is the
same, for a candidate that chose not to be the first.
"""

# Elects a dispatcher, or extends its term, unless another one's term is running.
# KEYS: leader. ARGV: the time, the candidate, the end of its term, whether it may be the first.
_ELECT = """
local held = redis.call('GET', KEYS[1])
if held then
    local deadline, name = string.match(held, '(%S+) (.*)')
    if name ~= ARGV[2] and tonumber(deadline) > tonumber(ARGV[1]) then return 'lost' end
elseif ARGV[4] == '0' then
    return 'vacant'
end
redis.call('SET', KEYS[1], ARGV[3] .. ' ' .. ARGV[2], 'EX', 86400)
return held and 'won' or 'first'
"""
# Records tasks as sent and extends the leader's term, unless the sender has been replaced.
# KEYS: leader, sent. ARGV: the sender, the end of its term, and then fields and values of `sent`.
_RECORD_SENT = """
if string.match(redis.call('GET', KEYS[1]) or '', ' (.*)') ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[2] .. ' ' .. ARGV[1], 'EX', 86400)
redis.call('HSET', KEYS[2], unpack(ARGV, 3))
return 1
"""
# Turns a sent task into a lease. A message that is repeated or was withdrawn finds none.
# KEYS: sent, leases, revoked. ARGV: the field of `sent`, the field of `leases`, and its value.
_CLAIM = """
if redis.call('HEXISTS', KEYS[1], ARGV[1]) == 0 then return 0 end
redis.call('HSET', KEYS[2], ARGV[2], ARGV[3])
redis.call('HDEL', KEYS[1], ARGV[1])
redis.call('HDEL', KEYS[3], ARGV[2])
return 1
"""
# Reads hashes, and with ARGV[1] takes all reports, at one instant. So a task is always found as
# sent, leased or reported. The reply is one string, since redis-py is slow to parse thousands.
# KEYS: reports, and then the hashes.
_READ = """
local found = {{}}
if ARGV[1] == '1' then
    found[1] = redis.call('LRANGE', KEYS[1], 0, -1)
    redis.call('DEL', KEYS[1])
end
for i = 2, #KEYS do found[i] = redis.call('HGETALL', KEYS[i]) end
return cjson.encode(found)
"""
_HASHES = "workers", "troubles", "sent", "leases", "last"
_REPORTS_KEPT = 10_000  # while there is no leader. A new one reads the store anyway
_FAILURES_KEPT = 20
_JOBS_CHANGED = "jobs changed"  # stands among the reports


class Broker:
    """The fleet's shared state in Redis: workers, their tasks, the leader and counters.

    Every method that uses Redis raises `Unavailable` if Redis fails.
    """

    def __init__(self, url: str, store_id: str, lease_seconds: float) -> None:
        """Set up the client, which connects on first use.

        Args:
            url: A redis:// or rediss:// URL.
            store_id: Part of every key, so that fleets with different stores can share one Redis.
            lease_seconds: How long a lease or a worker's heartbeat lasts unless it is renewed.
        """
        self.url, self.lease_seconds = url, lease_seconds
        self._prefix = f"fidfleet:{store_id}:"
        self._redis: Any = connect(url)

    def ping(self) -> None:
        """Check that Redis answers, and raise `BadInput` if a fleet can never use it."""
        self._redis.check_mode()

    def check_room(self) -> None:
        """Raise `Unavailable` if Redis is full."""
        self._redis.check_room()

    def now(self) -> float:
        """Return the fleet's time, which is that of the Redis server. It never raises."""
        return float(self._redis.now())

    def inbox(self, worker: str) -> str:
        """Return the name of a worker's own Celery queue."""
        return self._key(f"inbox:{worker}")

    # What workers call.

    def announce(self, info: WorkerInfo) -> None:
        """Send a worker's heartbeat, which lists it as alive for `lease_seconds`."""
        self._redis.hset(self._key("workers"), info.name, self._until(self.lease_seconds, info))

    def claim(self, lease: Lease) -> bool:
        """Take a lease, and return True, if its task is still recorded as sent to its worker."""
        keys = map(self._key, ("sent", "leases", "revoked"))
        fields = _sent_field(lease.worker, lease.task), _lease_field(lease)
        value = self._until(self.lease_seconds, lease)
        return bool(self._redis.eval(_CLAIM, 3, *keys, *fields, value))

    def renew(self, lease: Lease) -> bool:
        """Extend a lease, even one that has lapsed or been wiped. Return whether it is revoked."""
        field, pipeline = _lease_field(lease), self._redis.pipeline(transaction=False)
        pipeline.hset(self._key("leases"), field, self._until(self.lease_seconds, lease))
        return bool(self._redis.execute(pipeline.hexists(self._key("revoked"), field))[1])

    def report(self, report: Report) -> None:
        """Release a lease, tell the dispatcher how its task ended, and count a finished shard."""
        lease, pipeline, totals = report.lease, self._redis.pipeline(), self._key("totals")
        self._push(pipeline, canonical(report))
        self._drop(pipeline, lease)
        if lease.images:
            pipeline.hset(self._key("last"), lease.worker, canonical(lease))
        if lease.images and report.is_stored:
            pipeline.hincrby(totals, "images", lease.images)
            pipeline.hincrbyfloat(totals, "seconds", lease.seconds)
            pipeline.hincrby(totals, f"bucket-{bisect_left(DURATION_BUCKETS, lease.seconds)}", 1)
        self._redis.execute(pipeline)

    def leases_of(self, worker: str) -> list[Lease]:
        """Return a worker's leases, lapsed ones included."""
        held = self._redis.hgetall(self._key("leases")).items()
        own = (value for field, value in sorted(held) if field.startswith(f"{worker} "))
        return [parse(Lease, value.partition(" ")[2]) for value in own]

    def set_aside(self, worker: str, trouble: Trouble, seconds: float) -> None:
        """Keep tasks from a worker for the next `seconds`. With 0, that trouble is over."""
        field = f"{worker} {trouble.kind}"
        self._redis.hset(self._key("troubles"), field, self._until(seconds, trouble))

    def troubles_of(self, worker: str) -> set[TroubleKind]:
        """Return the kinds of trouble for which a worker is now set aside."""
        kinds = get_args(TroubleKind)
        values = self._redis.hmget(self._key("troubles"), [f"{worker} {kind}" for kind in kinds])
        return {kind for kind, value in zip(kinds, values, strict=True) if self._is_current(value)}

    def record_failure(self, worker: str, text: str) -> None:
        """Keep a line about a failed task for a day, for `celery inspect failed`."""
        key = self._key(f"failed:{worker}")
        pipeline = self._redis.pipeline().rpush(key, redact(text))
        self._redis.execute(pipeline.ltrim(key, -_FAILURES_KEPT, -1).expire(key, 86_400))

    def recent_failures(self, worker: str) -> list[str]:
        """Return the lines that `record_failure` has kept for a worker, oldest first."""
        return list(self._redis.lrange(self._key(f"failed:{worker}"), 0, -1))

    def forget(self, workers: Sequence[str]) -> None:
        """Remove workers that have stopped, along with the tasks that were waiting for them."""
        names, pipeline = set(workers), self._redis.pipeline()
        for name in ("workers", "troubles", "sent", "revoked", "last"):
            fields = self._redis.hkeys(self._key(name))
            if own := [field for field in fields if field.partition(" ")[0] in names]:
                pipeline.hdel(self._key(name), *own)
        self._redis.execute(pipeline.delete(*map(self.inbox, workers)))

    # What dispatchers call.

    def elect_leader(self, dispatcher: str, seconds: float, may_be_first: bool = True) -> Election:
        """Try to make `dispatcher` the one that sends tasks for `seconds`. With 0, it resigns."""
        now = self.now()
        arguments = now, dispatcher, now + seconds if seconds else 0, int(may_be_first)
        outcome: Election = self._redis.eval(_ELECT, 1, self._key("leader"), *arguments)
        return outcome

    def has_reports(self) -> bool:
        """Return whether `take_reports` would find anything new."""
        return bool(self._redis.exists(self._key("reports")))

    def take_reports(self) -> tuple[Fleet, list[Report], bool]:
        """Return the fleet, the reports since the last call, and whether a job was opened."""
        taken, fleet = self._read(take_reports=True)
        reports = [parse(Report, text) for text in taken if text != _JOBS_CHANGED]
        return fleet, reports, _JOBS_CHANGED in taken

    def record_sent(self, leader: str, term: float, sends: Sequence[tuple[str, Task]]) -> bool:
        """Record tasks that are about to be queued, and extend the leader's `term`, in seconds.

        Returns False, having changed nothing, if `leader` is no longer the leader.
        """
        now, keys = self.now(), (self._key("leader"), self._key("sent"))
        entries = [(_sent_field(*send), now + place / 1e6) for place, send in enumerate(sends)]
        flat = (item for entry in entries for item in entry)
        return bool(self._redis.eval(_RECORD_SENT, 2, *keys, leader, now + term, *flat))

    def withdraw(self, sends: Iterable[tuple[str, Task]]) -> None:
        """Take tasks back from workers. The messages stay queued, but can no longer be claimed."""
        if fields := [_sent_field(*send) for send in sends]:
            self._redis.hdel(self._key("sent"), *fields)

    def revoke(self, lease: Lease) -> None:
        """Tell a worker, at its next renewal, that a task is no longer wanted from it."""
        self._redis.hset(self._key("revoked"), _lease_field(lease), 1)

    def drop(self, lease: Lease) -> None:
        """Delete a lease that has lapsed."""
        self._redis.execute(self._drop(self._redis.pipeline(), lease))

    def publish(self, summary: Mapping[str, bytes], open_jobs: int) -> None:
        """Replace the leader's summary, which has a text under each name."""
        key, counts = self._key("summary"), {"dispatched": self.now(), "open": open_jobs}
        pipeline = self._redis.pipeline().delete(key).hset(key, mapping=summary)
        self._redis.execute(pipeline.hset(self._key("totals"), mapping=counts))

    # What anyone calls.

    def note_job_change(self) -> None:
        """Tell the leader that a job has been opened, so that it looks in the store now."""
        self._redis.execute(self._push(self._redis.pipeline(), _JOBS_CHANGED))

    def summary(self, names: Sequence[str] | None = None) -> dict[str, str]:
        """Return the texts that the leader has published under `names`, or else all of them."""
        if names is None:
            return dict(self._redis.hgetall(self._key("summary")))
        texts = self._redis.hmget(self._key("summary"), names)
        return {name: text for name, text in zip(names, texts, strict=True) if text}

    def has_dispatcher(self) -> bool:
        """Return whether any dispatcher is currently the leader."""
        return self._is_current(self._redis.get(self._key("leader")))

    def totals(self) -> Totals:
        """Return the fleet's counters, for monitoring."""
        found = self._redis.hgetall(self._key("totals"))
        buckets = range(len(DURATION_BUCKETS) + 1)
        return Totals(
            images=int(found.get("images", 0)),
            seconds=float(found.get("seconds", 0)),
            shards=tuple(int(found.get(f"bucket-{i}", 0)) for i in buckets),
            since_dispatch=self.now() - float(found["dispatched"]) if "open" in found else None,
            open_jobs=int(found.get("open", 0)),
        )

    def fleet(self) -> Fleet:
        """Return a snapshot of the workers, their queued tasks and the leases."""
        return self._read(take_reports=False)[1]

    def _read(self, take_reports: bool) -> tuple[list[str], Fleet]:
        keys, now = [self._key(name) for name in ("reports", *_HASHES)], self.now()
        reports, *flat = json.loads(self._redis.eval(_READ, len(keys), *keys, int(take_reports)))
        # Each is a list of fields and values in turn, or {} if it is empty.
        hashes = [dict(zip(each[::2], each[1::2], strict=True)) if each else {} for each in flat]
        return list(reports), _fleet(dict(zip(_HASHES, hashes, strict=True)), now)

    def _key(self, name: str) -> str:
        return self._prefix + name

    def _until(self, seconds: float, record: object) -> bytes:
        return b"%.3f %s" % (self.now() + seconds if seconds else 0, canonical(record))

    def _is_current(self, value: str | None) -> bool:
        return value is not None and float(value.partition(" ")[0]) > self.now()

    def _push(self, pipeline: Any, text: str | bytes) -> Any:
        key = self._key("reports")
        return pipeline.rpush(key, text).ltrim(key, -_REPORTS_KEPT, -1)

    def _drop(self, pipeline: Any, lease: Lease) -> Any:
        field = _lease_field(lease)
        return pipeline.hdel(self._key("leases"), field).hdel(self._key("revoked"), field)


def _fleet(hashes: Mapping[str, dict[str, str]], now: float) -> Fleet:
    def entries(name: str, kind: type[T]) -> Iterator[tuple[str, T, bool]]:
        """Yield each entry's worker and record, and whether its deadline is still to come."""
        for field, value in sorted(hashes[name].items()):
            deadline, _, text = value.partition(" ")
            yield field.partition(" ")[0], _parsed(kind, text), float(deadline) > now

    inboxes = defaultdict[str, list[Task]](list)
    for field, _ in sorted(hashes["sent"].items(), key=lambda entry: (float(entry[1]), entry[0])):
        worker, _, text = field.partition(" ")
        inboxes[worker].append(_parsed(Task, text))
    held = list(entries("leases", Lease))
    leases = tuple(lease for _, lease, is_live in held if is_live)
    running = {lease.worker: lease for lease in leases if not lease.storing}
    last = {name: _parsed(Lease, text) for name, text in hashes["last"].items()}
    troubles = {name: each for name, each, is_live in entries("troubles", Trouble) if is_live}
    workers = tuple(
        Worker(info, tuple(inboxes[name]), running.get(name), last.get(name), troubles.get(name))
        for name, info, is_live in entries("workers", WorkerInfo)
        if is_live
    )
    gone = {*hashes["workers"], *inboxes, *last} - {worker.name for worker in workers}
    lapsed = tuple(lease for _, lease, is_live in held if not is_live)
    return Fleet(workers, leases, lapsed, tuple(sorted(gone)))


_parsed: Any = lru_cache(16_384)(parse)  # most records are the same from one snapshot to the next


def _sent_field(worker: str, task: Task) -> str:
    return f"{worker} {canonical(task).decode()}"


def _lease_field(lease: Lease) -> str:
    return f"{lease.worker} {lease.task.id}"
