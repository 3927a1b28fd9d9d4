"""Content hashes, from which every id is made."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any


def canonical(value: object, expand: Callable[[Any], object] = asdict) -> bytes:
    """One fixed spelling of a JSON value. `expand` turns the records in it into JSON values."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), default=expand).encode()


def sha256(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def make_id(*parts: object) -> str:
    """A 128-bit id that changes whenever any of `parts` does.

    A record among them stands for what its `identity()` returns, so that a field that is added
    to the record changes no id by accident.
    """
    return sha256(canonical(parts, lambda record: record.identity()))[:32]


def if_set(name: str, value: object, default: object = None) -> dict[str, object]:
    """A further part of an identity. At its default it is left out, and the id is as before."""
    return {} if value == default else {name: value}


def images_digest(image_hashes: Iterable[bytes]) -> str:
    """Identifies a run of image files by their bytes and order, and not by their names."""
    return sha256(b"images" + b"".join(image_hashes))
