"""Content hashes, from which every id is made."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any


def canonical(value: object, expand: Callable[[Any], object] = asdict) -> bytes:
    """Encode a value as compact JSON with sorted keys, so that its bytes are reproducible.

    `expand` converts each record (dataclass) within the value to a JSON value.
    """
    return json.dumps(value, sort_keys=True, separators=(",", ":"), default=expand).encode()


def sha256(data: bytes | memoryview) -> str:
    """Return the SHA-256 of `data` in hexadecimal."""
    return hashlib.sha256(data).hexdigest()


def make_id(*parts: object) -> str:
    """Hash `parts` into a 128-bit hexadecimal id.

    A record among them is replaced by its `identity()`, so that adding a field to the record
    changes no id by accident.
    """
    return sha256(canonical(parts, lambda record: record.identity()))[:32]


def if_set(name: str, value: object, default: object = None) -> dict[str, object]:
    """Return `{name: value}`, or an empty dict if `value` equals `default`.

    Use it to add a field to an `identity()` without changing the ids that exist already.
    """
    return {} if value == default else {name: value}


def images_digest(image_hashes: Iterable[bytes]) -> str:
    """Hash a sequence of image files by their bytes and order, ignoring their names."""
    return sha256(b"images" + b"".join(image_hashes))
