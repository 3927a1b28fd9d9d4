"""The interface that a folder and a bucket share."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from fidfleet_storage.backends.local import LocalStore
from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.objects import StoredObject


class Store(Protocol):
    """Objects that are written once. Keys are paths with `/` between their parts.

    Every method raises `Unavailable` for a failure that may pass, and `WorkerUnusable` when this
    machine is not allowed to do what it asked.
    """

    @property
    def url(self) -> str: ...

    def create(self, key: str, data: bytes) -> bool:
        """Publish whole or not at all; return False, changing nothing, if the key exists."""

    def get(self, key: str) -> bytes:
        """Raise `Missing` if the key does not exist."""

    def exists(self, key: str) -> bool: ...

    def keys(self, prefix: str) -> list[str]:
        """The keys that start with `prefix`, sorted."""

    def objects(self, prefix: str) -> Iterator[StoredObject]:
        """The same keys with their sizes and times, in any order."""

    def delete(self, key: str) -> None:
        """Do nothing if the key does not exist."""


def open_store(url: str) -> Store:
    """A folder, or `s3://bucket/prefix`."""
    if url.startswith("s3://"):
        from fidfleet_storage.backends.s3 import S3Store  # boto3 is slow to import

        return S3Store(url)
    if "://" in url:
        raise BadInput(
            f"The store {url} is of an unknown kind. Give a folder or s3://BUCKET/PREFIX."
        )
    return LocalStore(Path(url))
