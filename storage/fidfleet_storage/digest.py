"""Content hashes, from which every id is made."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict


def canonical(value: object) -> bytes:
    """One fixed spelling of a JSON value, in which dataclasses count as objects."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), default=asdict).encode()


def sha256(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def make_id(*parts: object) -> str:
    """A 128-bit id that changes whenever any of `parts` does."""
    return sha256(canonical(parts))[:32]


def images_digest(image_hashes: Iterable[bytes]) -> str:
    """Identifies a run of image files by their bytes and order, and not by their names."""
    return sha256(b"images" + b"".join(image_hashes))
