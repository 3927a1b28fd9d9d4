"""Retries operations on a store through a temporary outage."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import tenacity

from fidfleet_storage.backends.store import Store
from fidfleet_storage.backends.write_id import as_one_write
from fidfleet_storage.errors import Unavailable
from fidfleet_storage.records.objects import StoredObject

T = TypeVar("T")


@dataclass(frozen=True)
class RetryPolicy:
    """Retries a call that raises `Unavailable`, with jittered exponential backoff.

    Attributes:
        seconds: How long to keep retrying before the error is raised.
        on_wait: Called with the error's message before each wait.
    """

    seconds: float
    on_wait: Callable[[str], None] = lambda cause: None

    def __call__(self, attempt: Callable[[], T]) -> T:
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Unavailable),
            wait=tenacity.wait_random_exponential(multiplier=0.25, max=10),
            stop=tenacity.stop_after_delay(self.seconds),
            before_sleep=lambda call: self.on_wait(str(call.outcome and call.outcome.exception())),
            reraise=True,
        )(attempt)


@dataclass(frozen=True)
class RetryingStore:
    """Wraps a `Store` and retries each operation, so that an outage wastes no finished work."""

    store: Store
    retry: RetryPolicy

    @property
    def url(self) -> str:
        return self.store.url

    def create(self, key: str, data: bytes) -> bool:
        return self.retry(as_one_write(lambda: self.store.create(key, data)))

    def replace(self, key: str, data: bytes) -> None:
        self.retry(lambda: self.store.replace(key, data))

    def get(self, key: str) -> bytes:
        return self.retry(lambda: self.store.get(key))

    def exists(self, key: str) -> bool:
        return self.retry(lambda: self.store.exists(key))

    def keys(self, prefix: str) -> list[str]:
        return self.retry(lambda: self.store.keys(prefix))

    def objects(self, prefix: str) -> Iterator[StoredObject]:
        return iter(self.retry(lambda: list(self.store.objects(prefix))))

    def scan(self, prefixes: Sequence[str]) -> dict[str, list[StoredObject]]:
        return self.retry(lambda: self.store.scan(prefixes))

    def delete(self, key: str) -> None:
        self.retry(lambda: self.store.delete(key))
