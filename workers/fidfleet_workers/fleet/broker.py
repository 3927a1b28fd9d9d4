"""Everything that fidfleet keeps in Redis, apart from what Celery puts there."""

import json
import uuid
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from fidfleet_storage.digest import canonical
from fidfleet_storage.errors import BadInput, Unavailable, describe
from fidfleet_storage.formats.documents import from_json
from fidfleet_storage.records.job import Round
from fidfleet_workers.fleet.state import (
    DURATION_BUCKETS,
    Fleet,
    Lease,
    Task,
    Totals,
    Worker,
    WorkerInfo,
)

# KEYS: the lease and its trail. ARGV: the worker, the lease's JSON, and milliseconds to live.
# A lease that has vanished is taken again. The trail outlives it, and shows who had it last.
_CLAIM = """
local held = redis.call('GET', KEYS[1])
if held and cjson.decode(held).worker ~= ARGV[1] then return false end
redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3])
local before = redis.call('GET', KEYS[2])
redis.call('SET', KEYS[2], ARGV[1], 'EX', 86400)
return before or ''
"""
_RELEASE = """
if redis.call('GET', KEYS[2]) == ARGV[1] then redis.call('DEL', KEYS[1], KEYS[2]) end
"""
# KEYS: the turn. ARGV: who wants it, and for how many milliseconds; 0 gives it up.
_TAKE_TURN = """
local holder = redis.call('GET', KEYS[1])
if holder and holder ~= ARGV[1] then return 0 end
if ARGV[2] == '0' then redis.call('DEL', KEYS[1]) return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 1
"""


def message_id(task: Task) -> str:
    """A Celery task id from which the task can be read back while it waits in an inbox."""
    return f"{task.round.job}.{task.round.number}.{task.id}.{uuid.uuid4().hex[:8]}"


def task_of(message: str) -> Task:
    job, number, task, _ = message.split(".")
    return Task(Round(job, int(number)), task)


def _waiting_task(message: str) -> Task:
    return task_of(json.loads(message)["headers"]["id"])


class Broker:
    """Keys carry the store's id, so that fleets with different stores can share one Redis."""

    def __init__(self, url: str, store_id: str, lease_seconds: float) -> None:
        if not url.startswith(("redis://", "rediss://")):
            raise BadInput("The broker must be a URL such as redis://HOST:6379/0, or rediss://.")
        self.url, self.lease_seconds = url, lease_seconds
        self._prefix = f"fidfleet:{store_id}:"
        self._milliseconds = round(lease_seconds * 1000)
        try:
            self._redis: Any = redis.Redis.from_url(
                url,
                decode_responses=True,
                socket_connect_timeout=3,
                socket_timeout=5,
                retry=Retry(NoBackoff(), 1),  # for a connection from before a restart
            )
        except ValueError:  # whose text would quote part of a password
            raise BadInput(
                "The broker's URL is not valid. Write it as redis://:PASSWORD@HOST:6379/0, "
                "with any of / ? # @ in the password percent-encoded."
            ) from None

    def ping(self) -> None:
        with self._translating():
            self._redis.ping()

    def inbox(self, worker: str) -> str:
        """The name of a worker's own Celery queue."""
        return f"{self._prefix}inbox:{worker}"

    def announce(self, presence: WorkerInfo) -> None:
        with self._translating():
            key = f"{self._prefix}worker:{presence.name}"
            self._redis.set(key, canonical(presence), px=self._milliseconds)

    def forget(self, worker: str) -> None:
        inbox = self.inbox(worker)
        with self._translating():
            self._redis.delete(f"{self._prefix}worker:{worker}", inbox)

    def withdraw(self, worker: str, task_id: str) -> None:
        """Take a task back out of a worker's inbox, if it is still waiting there."""
        with self._translating():
            for message in self._redis.lrange(self.inbox(worker), 0, -1):
                if _waiting_task(message).id == task_id:
                    self._redis.lrem(self.inbox(worker), 0, message)

    def claim(self, lease: Lease) -> str | None:
        """Take or renew a lease. None if another worker has it; else its last holder, or ""."""
        with self._translating():
            arguments = lease.worker, canonical(lease), self._milliseconds
            before: str | None = self._redis.eval(_CLAIM, 2, *self._keys(lease.task), *arguments)
        return before

    def lease(self, task: Task) -> Lease | None:
        with self._translating():
            value = self._redis.get(self._keys(task)[0])
        return from_json(Lease, json.loads(value)) if value else None

    def release(self, task: Task, worker: str) -> None:
        with self._translating():
            self._redis.eval(_RELEASE, 2, *self._keys(task), worker)

    def elect_leader(self, dispatcher: str, seconds: float) -> bool:
        """Whether this dispatcher is the one that sends tasks for the next `seconds`."""
        with self._translating():
            key, milliseconds = f"{self._prefix}turn", round(seconds * 1000)
            return bool(self._redis.eval(_TAKE_TURN, 1, key, dispatcher, milliseconds))

    def count_finished(self, finished: Lease) -> None:
        """Count a finished shard, for monitoring."""
        totals, bucket = f"{self._prefix}totals", bisect_left(DURATION_BUCKETS, finished.seconds)
        with self._translating():
            counting = self._redis.pipeline()
            counting.hincrby(totals, "images", finished.images)
            counting.hincrbyfloat(totals, "seconds", finished.seconds)
            counting.hincrby(totals, f"bucket-{bucket}", 1)
            counting.set(f"{self._prefix}last:{finished.worker}", canonical(finished), ex=3600)
            counting.execute()

    def totals(self) -> Totals:
        with self._translating():
            found = self._redis.hgetall(f"{self._prefix}totals")
            now = self._redis.time()[0]
        return Totals(
            images=int(found.get("images", 0)),
            seconds=float(found.get("seconds", 0)),
            shards=tuple(
                int(found.get(f"bucket-{i}", 0)) for i in range(len(DURATION_BUCKETS) + 1)
            ),
            since_dispatch=now - int(found["dispatched"]) if "dispatched" in found else None,
        )

    def note_dispatch(self) -> None:
        with self._translating():
            self._redis.hset(f"{self._prefix}totals", "dispatched", self._redis.time()[0])

    def has_dispatcher(self) -> bool:
        with self._translating():
            return bool(self._redis.exists(f"{self._prefix}turn"))

    def fleet(self) -> Fleet:
        """Inboxes are read before leases, the way a task moves, so that few slip between."""
        with self._translating():
            presences = [from_json(WorkerInfo, value) for value in self._values("worker:")]
            reading = self._redis.pipeline(transaction=False)
            for presence in presences:
                reading.lrange(self.inbox(presence.name), 0, -1)
            inboxes = reading.execute()
            leases = [from_json(Lease, value) for value in self._values("lease:")]
            finished = [from_json(Lease, value) for value in self._values("last:")]
            owners = {key.removeprefix(self.inbox("")) for key in self._scan("inbox:")}
        running = {lease.worker: lease for lease in leases if not lease.storing}
        last = {lease.worker: lease for lease in finished}
        workers = [
            Worker(
                presence,
                tuple(map(_waiting_task, inbox[::-1])),
                running.get(presence.name),
                last.get(presence.name),
            )
            for presence, inbox in zip(presences, inboxes, strict=True)
        ]
        return Fleet(
            tuple(sorted(workers, key=lambda worker: worker.name)),
            {lease.task.id: lease for lease in leases},
            tuple(owners - {presence.name for presence in presences}),
        )

    def last_holders(self) -> dict[str, str]:
        """By task id, the worker that took it and has not given it back, alive or not."""
        with self._translating():
            keys = list(self._scan("trail:"))
            holders = self._redis.mget(keys) if keys else []
        return {
            key.rpartition(":")[2]: name for key, name in zip(keys, holders, strict=True) if name
        }

    def _scan(self, kind: str) -> set[str]:
        return set(self._redis.scan_iter(f"{self._prefix}{kind}*", count=10_000))

    def _values(self, kind: str) -> list[object]:
        keys = self._scan(kind)
        return [json.loads(value) for value in self._redis.mget(keys) if value] if keys else []

    def _keys(self, task: Task) -> tuple[str, str]:
        return f"{self._prefix}lease:{task.id}", f"{self._prefix}trail:{task.id}"

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except redis.RedisError as error:
            raise Unavailable(
                f"Cannot use the broker {self.url} ({describe(error)}). "
                "Check that Redis is running there, and the URL's port and password."
            ) from error
