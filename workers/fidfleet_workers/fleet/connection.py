"""The connection to Redis: its errors, its checks and its clock."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from fidfleet_storage.errors import BadInput, Unavailable, describe

_SYNC_SECONDS = 10  # between readings of the server's clock
_FULL = 0.98  # the share of maxmemory from which Redis counts as full


class Connection(redis.Redis):
    """A Redis client whose commands raise `Unavailable` in place of redis-py's own errors."""

    url: str
    _offset: float | None = None  # from the monotonic clock to the server's
    _synced_at = -math.inf

    def execute_command(self, *args: Any, **options: Any) -> Any:
        with self._translating_errors():
            return super().execute_command(*args, **options)  # type: ignore[no-untyped-call]

    def execute(self, pipeline: Any) -> Any:
        """Run a pipeline, whose commands do not pass through `execute_command`."""
        with self._translating_errors():
            return pipeline.execute()

    def now(self) -> float:
        """Return the server's time, which the whole fleet shares whatever its own clocks say."""
        asked = time.monotonic()
        if self._offset is None or asked - self._synced_at > _SYNC_SECONDS:
            self._synced_at = asked
            with suppress(Unavailable):
                seconds, microseconds = self.execute_command("TIME")
                if self._offset is None or time.monotonic() - asked < 1:  # else it is out of date
                    self._offset = seconds + microseconds / 1e6 - time.monotonic()
        return time.time() if self._offset is None else time.monotonic() + self._offset

    def check_mode(self) -> None:
        """Check that Redis answers, and raise `BadInput` if it is in cluster mode."""
        self.ping()
        if self._info("cluster").get("cluster_enabled"):
            raise BadInput(
                f"The broker {self.url} is in cluster mode, which Celery's queues cannot use. "
                "Give a Redis with cluster mode off. A small one serves 1,000 workers."
            )

    def check_room(self) -> None:
        """Raise `Unavailable` if Redis is at its memory limit, and so refuses or evicts keys."""
        memory = self._info("memory")
        if memory.get("maxmemory") and memory["used_memory"] >= _FULL * memory["maxmemory"]:
            raise self._full()

    def _info(self, section: str) -> Any:
        with suppress(Unavailable):  # some hosted servers do not allow INFO
            return self.execute_command("INFO", section)
        return {}

    def _full(self) -> Unavailable:
        return Unavailable(
            f"The broker {self.url} has reached its maxmemory. The fleet waits until there is "
            "room. Raise that limit, or delete what other programs keep there."
        )

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except redis.RedisError as error:
            if "maxmemory" in str(error):
                raise self._full() from error
            raise Unavailable(
                f"Cannot use the broker {self.url} ({describe(error)}). "
                "Check that Redis is running there, and the URL's port and password."
            ) from error


def connect(url: str) -> Connection:
    """Return a client for a redis:// or rediss:// URL. It connects on first use."""
    if not url.startswith(("redis://", "rediss://")):
        raise BadInput("The broker must be a URL such as redis://HOST:6379/0, or rediss://.")
    try:
        client = Connection.from_url(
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
    assert isinstance(client, Connection)
    client.url = url
    return client
