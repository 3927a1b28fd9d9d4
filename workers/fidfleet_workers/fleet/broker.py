"""Everything that fidfleet keeps in Redis, apart from what Celery puts there."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from fidfleet_storage.digest import canonical
from fidfleet_storage.errors import BadInput, Unavailable, describe, redact
from fidfleet_storage.formats.documents import parse
from fidfleet_workers.fleet.state import (
    DURATION_BUCKETS,
    Fleet,
    Lease,
    Task,
    Totals,
    Worker,
    WorkerInfo,
)

# Takes or renews a lease, even one that has expired or was lost in a Redis restart. A second key
# records the last holder after the lease expires, so that a lost shard can be attributed.
# KEYS: the lease, and its last holder. ARGV: the worker, the lease's JSON, and its lifetime in ms.
_CLAIM = """
local held = redis.call('GET', KEYS[1])
if held and cjson.decode(held).worker ~= ARGV[1] then return false end
redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3])
local before = redis.call('GET', KEYS[2])
redis.call('SET', KEYS[2], ARGV[1], 'EX', 86400)
return before or ''
"""
# Deletes a lease and its last holder, if that is this worker. KEYS: as above. ARGV: the worker.
_RELEASE = """
if redis.call('GET', KEYS[2]) == ARGV[1] then redis.call('DEL', KEYS[1], KEYS[2]) end
"""
# Elects a dispatcher as the leader, or extends its term, unless another one is the leader.
# KEYS: the leader. ARGV: the candidate, and its term in ms, where 0 means that it resigns.
_ELECT = """
local holder = redis.call('GET', KEYS[1])
if holder and holder ~= ARGV[1] then return 0 end
if ARGV[2] == '0' then redis.call('DEL', KEYS[1]) return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 1
"""
# Lists a task that is about to be sent, and drops those that have since left the Celery queue.
# KEYS: our list of sent tasks, and the worker's Celery queue. ARGV: the task's JSON.
_RECORD_SENT = """
redis.call('RPUSH', KEYS[1], ARGV[1])
redis.call('LTRIM', KEYS[1], -1 - redis.call('LLEN', KEYS[2]), -1)
"""
_FAILURES_KEPT = 20


class _Client(redis.Redis):
    """A Redis client whose commands raise `Unavailable` in place of redis-py's own errors."""

    url: str

    def execute_command(self, *args: Any, **options: Any) -> Any:
        with _translating_errors(self.url):
            return super().execute_command(*args, **options)  # type: ignore[no-untyped-call]


class Broker:
    """The fleet's shared state in Redis: workers, queues, leases, the leader and counters.

    Every method that uses Redis raises `Unavailable` if Redis fails.
    """

    _redis: Any

    def __init__(self, url: str, store_id: str, lease_seconds: float) -> None:
        """Set up the client, which connects on first use.

        Args:
            url: A redis:// or rediss:// URL.
            store_id: Part of every key, so that fleets with different stores can share one Redis.
            lease_seconds: How long a lease or a worker's heartbeat lasts unless it is renewed.
        """
        if not url.startswith(("redis://", "rediss://")):
            raise BadInput("The broker must be a URL such as redis://HOST:6379/0, or rediss://.")
        self.url, self.lease_seconds = url, lease_seconds
        self._prefix = f"fidfleet:{store_id}:"
        self._milliseconds = round(lease_seconds * 1000)
        try:
            self._redis = _Client.from_url(
                url,
                decode_responses=True,
                socket_connect_timeout=3,
                socket_timeout=5,
                retry=Retry(NoBackoff(), 1),  # reconnects once if Redis has been restarted
            )
        except ValueError:  # not passed on, because its text could quote part of a password
            raise BadInput(
                "The broker's URL is not valid. Write it as redis://:PASSWORD@HOST:6379/0, "
                "with any of / ? # @ in the password percent-encoded."
            ) from None
        self._redis.url = url

    def ping(self) -> None:
        """Check that Redis answers."""
        self._redis.ping()

    def inbox(self, worker: str) -> str:
        """Return the name of a worker's own Celery queue."""
        return f"{self._prefix}inbox:{worker}"

    def announce(self, info: WorkerInfo) -> None:
        """Send a worker's heartbeat, which lists it as alive for `lease_seconds`."""
        key = f"{self._prefix}worker:{info.name}"
        self._redis.set(key, canonical(info), px=self._milliseconds)

    def forget(self, worker: str) -> None:
        """Remove a worker that has stopped, along with the tasks that were waiting for it."""
        self._redis.delete(f"{self._prefix}worker:{worker}", *self._queue_keys(worker))

    def record_sent(self, worker: str, task: Task) -> None:
        """Record a task that is about to be put on a worker's queue.

        A queue is first in, first out. So if it holds n messages, they are the last n of these.
        """
        self._redis.eval(_RECORD_SENT, 2, *self._queue_keys(worker), canonical(task))

    def withdraw(self, worker: str, task_id: str) -> None:
        """Stop counting a task as waiting for a worker, because another worker is getting it.

        The message stays queued. The worker will find the task leased or done, and skip it.
        """
        for index, sent in enumerate(self._redis.lrange(self._sent_key(worker), 0, -1)):
            if sent and parse(Task, sent).id == task_id:
                self._redis.lset(self._sent_key(worker), index, "")

    def record_failure(self, worker: str, text: str) -> None:
        """Keep a line about a failed task for a day, for `celery inspect failed`."""
        key = f"{self._prefix}failed:{worker}"
        pipeline = self._redis.pipeline().rpush(key, redact(text))
        self._execute(pipeline.ltrim(key, -_FAILURES_KEPT, -1).expire(key, 86_400))

    def recent_failures(self, worker: str) -> list[str]:
        """Return the lines that `record_failure` has kept for a worker, oldest first."""
        return list(self._redis.lrange(f"{self._prefix}failed:{worker}", 0, -1))

    def claim(self, lease: Lease) -> str | None:
        """Take or renew a lease.

        Returns None if another worker holds it. Otherwise returns the last worker that claimed the
        task without releasing it, or "" if there is none.
        """
        arguments = lease.worker, canonical(lease), self._milliseconds
        before: str | None = self._redis.eval(_CLAIM, 2, *self._lease_keys(lease.task), *arguments)
        return before

    def leases(self) -> list[Lease]:
        """Return the leases that have not expired, of all workers."""
        return [parse(Lease, value) for value in self._values("lease:").values()]

    def release(self, task: Task, worker: str) -> None:
        """Release a task's lease, if `worker` is its holder."""
        self._redis.eval(_RELEASE, 2, *self._lease_keys(task), worker)

    def elect_leader(self, dispatcher: str, seconds: float) -> bool:
        """Try to make `dispatcher` the one that sends tasks for the next `seconds`.

        Returns whether it is now the leader. With 0 seconds, it resigns.
        """
        key, milliseconds = f"{self._prefix}turn", round(seconds * 1000)
        return bool(self._redis.eval(_ELECT, 1, key, dispatcher, milliseconds))

    def count_finished(self, finished: Lease) -> None:
        """Count a finished shard, for monitoring."""
        totals, bucket = f"{self._prefix}totals", bisect_left(DURATION_BUCKETS, finished.seconds)
        pipeline = self._redis.pipeline()
        pipeline.hincrby(totals, "images", finished.images)
        pipeline.hincrbyfloat(totals, "seconds", finished.seconds)
        pipeline.hincrby(totals, f"bucket-{bucket}", 1)
        pipeline.set(f"{self._prefix}last:{finished.worker}", canonical(finished), ex=3600)
        self._execute(pipeline)

    def totals(self) -> Totals:
        """Return the fleet's counters, for monitoring."""
        found = self._redis.hgetall(f"{self._prefix}totals")
        now = self._redis.time()[0]
        buckets = range(len(DURATION_BUCKETS) + 1)
        return Totals(
            images=int(found.get("images", 0)),
            seconds=float(found.get("seconds", 0)),
            shards=tuple(int(found.get(f"bucket-{i}", 0)) for i in buckets),
            since_dispatch=now - int(found["dispatched"]) if "dispatched" in found else None,
        )

    def record_dispatch(self) -> None:
        """Record that a dispatcher has just finished a cycle, for monitoring."""
        self._redis.hset(f"{self._prefix}totals", "dispatched", self._redis.time()[0])

    def has_dispatcher(self) -> bool:
        """Return whether any dispatcher is currently the leader."""
        return bool(self._redis.exists(f"{self._prefix}turn"))

    def fleet(self) -> Fleet:
        """Return a snapshot of the workers, their queued tasks and the leases.

        A task moves from a queue to a lease, so reading them in that order misses the fewest.
        """
        infos = [parse(WorkerInfo, value) for value in self._values("worker:").values()]
        pipeline = self._redis.pipeline(transaction=False)
        for info in infos:
            pipeline.llen(self.inbox(info.name)).lrange(self._sent_key(info.name), 0, -1)
        replies = self._execute(pipeline)
        leases = self.leases()
        running = {lease.worker: lease for lease in leases if not lease.storing}
        last = {name: parse(Lease, value) for name, value in self._values("last:").items()}
        owners = {key.removeprefix(self._sent_key("")) for key in self._scan("sent:")}
        workers = []
        for info, waiting, sent in zip(infos, replies[::2], replies[1::2], strict=True):
            inbox = tuple(parse(Task, text) for text in sent[-waiting:] if text) if waiting else ()
            workers.append(Worker(info, inbox, running.get(info.name), last.get(info.name)))
        return Fleet(
            tuple(sorted(workers, key=lambda worker: worker.name)),
            {lease.task.id: lease for lease in leases},
            tuple(owners - {info.name for info in infos}),
        )

    def last_holders(self) -> dict[str, str]:
        """Return, by task id, the worker that claimed it and has not released it, alive or not."""
        return self._values("holder:")

    def _sent_key(self, worker: str) -> str:
        return f"{self._prefix}sent:{worker}"

    def _queue_keys(self, worker: str) -> tuple[str, str]:
        return self._sent_key(worker), self.inbox(worker)

    def _scan(self, kind: str) -> set[str]:
        return set(self._redis.scan_iter(f"{self._prefix}{kind}*", count=10_000))

    def _values(self, kind: str) -> dict[str, str]:
        """The values of the keys that start with `kind`, each under the rest of its key."""
        keys = self._scan(kind)
        pairs = zip(keys, self._redis.mget(keys) if keys else (), strict=True)
        return {key.removeprefix(self._prefix + kind): value for key, value in pairs if value}

    def _lease_keys(self, task: Task) -> tuple[str, str]:
        return f"{self._prefix}lease:{task.id}", f"{self._prefix}holder:{task.id}"

    def _execute(self, pipeline: Any) -> Any:
        """Run a pipeline, whose commands do not pass through `_Client`."""
        with _translating_errors(self.url):
            return pipeline.execute()


@contextmanager
def _translating_errors(url: str) -> Iterator[None]:
    try:
        yield
    except redis.RedisError as error:
        raise Unavailable(
            f"Cannot use the broker {url} ({describe(error)}). "
            "Check that Redis is running there, and the URL's port and password."
        ) from error
