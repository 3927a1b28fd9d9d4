"""What a listing says about an object."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StoredObject:
    key: str
    size: int
    modified: float
    etag: str = ""  # on S3
