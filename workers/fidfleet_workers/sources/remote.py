"""Reads users' objects on S3.

Every read is pinned to an ETag, so that a replaced object is never mistaken for the original.
"""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import groupby
from typing import BinaryIO

from fidfleet_storage.backends.retrying import RetryPolicy
from fidfleet_storage.backends.s3 import S3Store
from fidfleet_storage.backends.s3_reads import CONNECTIONS
from fidfleet_storage.errors import BadInput, Missing
from fidfleet_storage.prefetch import prefetch_map
from fidfleet_storage.records.sets import Listing, RemotePart
from fidfleet_workers.sources import names
from fidfleet_workers.sources.archives import Zip
from fidfleet_workers.sources.container import Container, ImageFile, Member, ReadOptions, reading
from fidfleet_workers.sources.formats import open_container
from fidfleet_workers.sources.range_reader import RangeReader

_RETRY = RetryPolicy(seconds=30)
_PREFETCH_BYTES = 256 << 20


@cache
def _bucket(name: str) -> S3Store:
    return S3Store(f"s3://{name}")


def split_url(url: str) -> tuple[S3Store, str]:
    """Split an s3:// URL into a store for its bucket and the key within that bucket."""
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return _bucket(bucket), key


@dataclass(frozen=True)
class RemoteFile:
    """One version of an S3 object, identified by its ETag."""

    url: str
    etag: str
    size: int

    def identity(self) -> dict[str, object]:
        """Return the fields that identify the object's contents, for hashing into ids."""
        return {"url": self.url, "etag": self.etag, "size": self.size}

    def read(self, start: int, stop: int) -> bytes:
        """Read the bytes from `start` up to but excluding `stop`, retrying if S3 is unavailable."""
        if start >= stop:
            return b""
        bucket, key = split_url(self.url)
        try:
            if stop - start == self.size:
                return _RETRY(lambda: bucket.read_small(key, self.etag, self.size))
            return _RETRY(lambda: bucket.read_range(key, self.etag, start, stop))
        except Missing:
            raise BadInput(f"{self.url} has been deleted. Submit the job again.") from None

    def open(self) -> BinaryIO:
        """Open the object as a buffered, seekable binary file."""
        return io.BufferedReader(RangeReader(self.read, self.size))


def find(url: str) -> tuple[RemoteFile | None, dict[str, RemoteFile]]:
    """Look up an S3 URL as an object or, failing that, as a prefix.

    Returns `(object, {})`, or `(None, objects)` with the objects keyed by their relative names.
    """
    bucket, key = split_url(url)
    if key and not key.endswith("/"):
        try:
            found = bucket.stat(key)
            if found.size:  # some servers show a folder as an empty object
                return RemoteFile(url, found.etag, found.size), {}
        except Missing:
            pass
        key += "/"
    return None, {
        found.key.removeprefix(key): RemoteFile(f"{bucket.url}/{found.key}", found.etag, found.size)
        for found in bucket.objects(key)
        if not found.key.endswith("/")
    }


def read_listing(listing: Listing) -> Iterator[ImageFile]:
    """Yield the images of a shard's listing in order, reading them directly from S3."""
    for kind, parts in groupby(listing.parts, lambda part: names.container_format(part.url)):
        if kind:
            for part in parts:
                yield from _read_members(part)
        else:
            yield from prefetch_map(
                _read_whole, parts, CONNECTIONS, lambda p: p.size / _PREFETCH_BYTES
            )


def _read_whole(part: RemotePart) -> ImageFile:
    return ImageFile(part.url, RemoteFile(part.url, part.etag, part.size).read(0, part.size))


def _read_members(part: RemotePart) -> Iterator[ImageFile]:
    members = [Member(*member) for member in part.members]
    options = ReadOptions(part.column, part.layout, part.value_range)
    remote = RemoteFile(part.url, part.etag, part.size)
    with reading(part.url), remote.open() as file:
        if names.container_format(part.url) == "zip":
            container = _open_zip(remote)
        else:
            container = open_container(part.url, part.url, file, options)
        for member, content in zip(members, container.read(members), strict=True):
            yield ImageFile.of(names.join(part.url, member.name), content)


@lru_cache(2)  # one zip for the samples, and one for the reference
def _open_zip(remote: RemoteFile) -> Container:
    """Open a remote zip, cached across shards because its directory grows with the whole set."""
    return Zip(remote.url, remote.open(), ReadOptions())
