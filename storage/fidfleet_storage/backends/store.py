"""The interface that a folder and a bucket share."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from fidfleet_storage.backends.local import LocalStore
from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.objects import StoredObject


class Store(Protocol):
    """A key-value store of write-once objects. Keys are paths with `/` between their parts.

    Every method raises `Unavailable` for a temporary failure, and `WorkerUnusable` if this machine
    lacks the permission or the setup for the operation.
    """

    @property
    def url(self) -> str:
        """The store's folder or S3 URL."""

    def create(self, key: str, data: bytes) -> bool:
        """Write an object atomically. If the key exists, change nothing and return False.

        Of several writers exactly one gets True, even if its reply was lost and it had to retry.
        """

    def replace(self, key: str, data: bytes) -> None:
        """Overwrite an object atomically, so that a reader gets its old bytes or its new ones.

        Only compaction may use this, since it leaves an object's meaning as it was.
        """

    def get(self, key: str) -> bytes:
        """Return an object's bytes, or raise `Missing` if the key does not exist."""

    def exists(self, key: str) -> bool:
        """Return whether there is an object under `key`."""

    def keys(self, prefix: str) -> list[str]:
        """Return the keys that start with `prefix`, sorted."""

    def objects(self, prefix: str) -> Iterator[StoredObject]:
        """List the key, size and time of each object under `prefix`, in any order."""

    def scan(self, prefixes: Sequence[str]) -> dict[str, list[StoredObject]]:
        """List the objects under as many of the sorted `prefixes` as one request allows.

        Returns them by prefix, for a leading run of `prefixes`, which may be empty.
        """

    def delete(self, key: str) -> None:
        """Delete an object, if it exists."""


def open_store(url: str) -> Store:
    """Open the store at `url`, which is a folder or `s3://bucket/prefix`."""
    if url.startswith("s3://"):
        from fidfleet_storage.backends.s3 import S3Store  # boto3 is slow to import

        return S3Store(url)
    if "://" in url:
        raise BadInput(
            f"The store {url} is of an unknown kind. Give a folder or s3://BUCKET/PREFIX."
        )
    return LocalStore(Path(url))
