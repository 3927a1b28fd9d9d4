"""Records that describe stored objects: their metadata, and the parts of a bundle."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

Kept = tuple[Literal["job", "shard", "upload"], str | None]
"""Something that gc must not delete, and its id. A record lists these in its `keeps()` method."""


@dataclass(frozen=True)
class StoredObject:
    """An object's metadata, as a listing of the store gives it.

    Attributes:
        size: In bytes.
        modified: In seconds since the epoch.
        etag: Set only on S3.
    """

    key: str
    size: int
    modified: float
    etag: str = ""


@dataclass(frozen=True)
class Manifest:
    """The table of contents of a bundle.

    Attributes:
        files: Each file's name and size in bytes, in order.
        chunks: The SHA-256 of each chunk of their concatenated bytes, in order.
    """

    files: tuple[tuple[str, int], ...]
    chunks: tuple[str, ...]


@dataclass(frozen=True)
class UploadHold:
    """Keeps gc from deleting the bundles that a running command uploads, given by their digests."""

    uploads: tuple[str, ...]

    def keeps(self) -> Iterator[Kept]:
        """List what gc must keep: those bundles."""
        return (("upload", digest) for digest in self.uploads)
