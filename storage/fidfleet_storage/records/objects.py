"""What a listing says about an object, and the list of an upload's parts."""

from dataclasses import dataclass
from typing import Literal

Kept = tuple[Literal["job", "shard", "upload"], str | None]
"""Something that gc must not delete, and its id. A record lists these in its `keeps()` method."""


@dataclass(frozen=True)
class StoredObject:
    key: str
    size: int
    modified: float
    etag: str = ""  # on S3


@dataclass(frozen=True)
class Manifest:
    files: tuple[tuple[str, int], ...]  # each one's name and size
    chunks: tuple[str, ...]  # the hashes of the pieces that their bytes are cut into
