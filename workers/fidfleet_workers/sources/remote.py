"""Users' objects on S3, read by ETag so that a replaced object is never mistaken for the old."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import groupby
from typing import TYPE_CHECKING, Any, BinaryIO

from fidfleet_storage.backends.retrying import RetryPolicy
from fidfleet_storage.backends.s3 import S3Store
from fidfleet_storage.errors import BadInput, Missing
from fidfleet_storage.prefetch import prefetch_map
from fidfleet_storage.records.sets import Listing, RemotePart
from fidfleet_workers.sources import names
from fidfleet_workers.sources.archives import Zip
from fidfleet_workers.sources.container import Container, ImageFile, Member, ReadOptions, reading
from fidfleet_workers.sources.formats import open_container

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_PATIENTLY = RetryPolicy(30)


@cache
def _bucket(name: str) -> S3Store:
    return S3Store(f"s3://{name}")


def split_url(url: str) -> tuple[S3Store, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return _bucket(bucket), key


@dataclass(frozen=True)
class RemoteFile:
    url: str
    etag: str
    size: int

    def identity(self) -> dict[str, object]:
        return {"url": self.url, "etag": self.etag, "size": self.size}

    def read(self, start: int, stop: int) -> bytes:
        if start >= stop:
            return b""
        bucket, key = split_url(self.url)
        try:
            return _PATIENTLY(lambda: bucket.read_range(key, self.etag, start, stop))
        except Missing:
            raise BadInput(f"{self.url} has been deleted. Submit the job again.") from None

    def open(self) -> BinaryIO:
        return io.BufferedReader(_Ranges(self), buffer_size=4 << 20)


def find(url: str) -> tuple[RemoteFile | None, dict[str, RemoteFile]]:
    """The object at `url`, or else the objects under it by their relative names."""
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
    for contained, parts in groupby(listing.parts, lambda p: bool(names.container_format(p.url))):
        if contained:
            for part in parts:
                yield from _read_members(part)
        else:
            yield from prefetch_map(_read_whole, parts, 16)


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
        for member, data in zip(members, container.read(members), strict=True):
            yield ImageFile(names.join(part.url, member.name), data)


@lru_cache(2)  # the samples and the reference
def _open_zip(remote: RemoteFile) -> Container:
    """Kept for the next shard, because its directory grows with the whole set."""
    return Zip(remote.url, remote.open(), ReadOptions())


class _Ranges(io.RawIOBase):
    def __init__(self, remote: RemoteFile) -> None:
        self._remote, self._position = remote, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0, /) -> int:
        position = offset + (0, self._position, self._remote.size)[whence]
        if position < 0:
            raise OSError("negative seek position")
        self._position = position
        return position

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        view: Any = memoryview(buffer).cast("B")
        data = self._remote.read(self._position, min(self._position + len(view), self._remote.size))
        view[: len(data)] = data
        self._position += len(data)
        return len(data)
