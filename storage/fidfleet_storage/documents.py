"""Records as JSON objects that carry the format version and a checksum."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

from fidfleet_storage import FORMAT
from fidfleet_storage.digest import canonical, sha256
from fidfleet_storage.errors import Damaged
from fidfleet_storage.store import Store

T = TypeVar("T")

_ADAPTERS: dict[type, Any] = {}


def from_json(kind: type[T], value: object) -> T:
    """Turn parsed JSON into the record `kind`, checking every field."""
    if kind not in _ADAPTERS:
        from pydantic import TypeAdapter  # not at the top: computing a shard must work without it

        _ADAPTERS[kind] = TypeAdapter(kind)
    record: T = _ADAPTERS[kind].validate_python(value)
    return record


def write(store: Store, key: str, record: object) -> bool:
    """Store a record unless the key exists, and say whether it was stored."""
    envelope = {"format": FORMAT, "sha256": sha256(canonical(record)), "record": record}
    return store.create(key, canonical(envelope))


def read(store: Store, key: str, kind: type[T]) -> T:
    """Raise `Missing` if the record is absent, or `Damaged` after deleting a bad one."""
    return from_json(kind, read_checked(store, key, _unwrap))


def read_checked(store: Store, key: str, unwrap: Callable[[bytes], T | None]) -> T:
    """Fetch an object through `unwrap`, which returns None for a bad checksum."""
    # The second read tells a bad object from a bad transfer, and sees a fresh replacement.
    for _ in range(2):
        if (content := unwrap(store.get(key))) is not None:
            return content
    store.delete(key)
    raise Damaged(f"{key} in {store.url} was damaged and has been deleted.")


def _unwrap(data: bytes) -> object:
    try:
        envelope = json.loads(data)
        intact = (envelope["format"], envelope["sha256"]) == (
            FORMAT,
            sha256(canonical(envelope["record"])),
        )
    except (ValueError, KeyError, TypeError):
        return None
    return envelope["record"] if intact else None
