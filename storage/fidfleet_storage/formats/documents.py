"""Records as JSON objects that carry the format version and a checksum.

Reading never changes the store. A record that cannot be read may be the only copy of something.
"""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from typing import Any, TypeVar

from fidfleet_storage import FORMAT, VERSION
from fidfleet_storage.backends.store import Store
from fidfleet_storage.digest import canonical, sha256
from fidfleet_storage.errors import Damaged, Missing, Unsupported
from fidfleet_storage.formats import keys

T = TypeVar("T")

_ADAPTERS: dict[type, Any] = {}


def from_json(kind: type[T], value: object) -> T:
    """Turn parsed JSON into the record `kind`, checking every field."""
    if kind not in _ADAPTERS:
        from pydantic import TypeAdapter  # not at the top: computing a shard must work without it

        _ADAPTERS[kind] = TypeAdapter(kind)
    record: T = _ADAPTERS[kind].validate_python(value)
    return record


def parse(kind: type[T], text: str) -> T:
    """Turn JSON text into the record `kind`, checking every field."""
    return from_json(kind, json.loads(text))


def encode(record: object) -> bytes:
    """Return a record's stored bytes: JSON with the format version and a checksum."""
    return canonical({"format": FORMAT, "sha256": sha256(canonical(record)), "record": record})


def write(store: Store, key: str, record: object) -> bool:
    """Store a record unless the key exists, and say whether it was stored."""
    return store.create(key, encode(record))


def write_or_restore(store: Store, key: str, record: object) -> None:
    """Store a record if it is missing, or in place of a damaged copy.

    Use it only where the key determines the record, so that the replacement is the same record.
    """
    ensure(store, key, lambda: read(store, key, type(record)), lambda: encode(record))


def ensure(store: Store, key: str, check: Callable[[], object], data: Callable[[], bytes]) -> None:
    """Store `data()` if `check()` raises `Missing` or `Damaged`. Damaged bytes are set aside."""
    try:
        check()
    except Missing:
        store.create(key, data())
    except Damaged:
        set_aside(store, key)
        store.create(key, data())


def set_aside(store: Store, key: str) -> str:
    """Move an object to where nothing reads or deletes it, and return its new key."""
    kept = f"{keys.SET_ASIDE}{time.time_ns()}/{key}"
    store.create(kept, store.get(key))
    store.delete(key)
    return kept


def read(store: Store, key: str, kind: type[T]) -> T:
    """Read and verify a record of the type `kind`.

    Raises `Missing` if it is absent, `Damaged` if it fails its checksum, and `Unsupported` unless
    this release understands every part of it.
    """
    envelope = read_checked(store, key, _intact_envelope)
    if envelope["format"] != FORMAT:
        raise _unsupported(store, key, f"format {envelope['format']!r}, and not {FORMAT}")
    try:
        record = from_json(kind, envelope["record"])
    except ValueError as error:
        problem: Any = error
        place = ".".join(map(str, problem.errors()[0]["loc"])) or "content"
        raise _unsupported(store, key, f"an unknown value as its {place}") from None
    if field := next(_unknown_fields(envelope["record"], record), None):
        raise _unsupported(store, key, f"the unknown field {field!r}")
    return record


def find(store: Store, key: str, kind: type[T]) -> T | None:
    """Read a record as `read` does, but return None if it is missing."""
    try:
        return read(store, key, kind)
    except Missing:
        return None


def read_checked(store: Store, key: str, unwrap: Callable[[bytes], T | None]) -> T:
    """Fetch an object and return `unwrap(its bytes)`.

    `unwrap` returns None for a bad checksum. If that happens twice, this raises `Damaged`.
    """
    # Retry once, in case the transfer was corrupted or the object has just been replaced.
    for _ in range(2):
        if (content := unwrap(store.get(key))) is not None:
            return content
    raise Damaged(
        f"{key} in {store.url} is damaged: it does not match its checksum. It has been kept. "
        "To repair it or set it aside, see: fidfleet store check"
    )


def _intact_envelope(data: bytes) -> dict[str, Any] | None:
    try:
        envelope: dict[str, Any] = json.loads(data)
        # Another format may have another kind of checksum.
        if envelope["format"] != FORMAT:
            return envelope
        return envelope if envelope["sha256"] == sha256(canonical(envelope["record"])) else None
    except (ValueError, KeyError, TypeError):
        return None


def _unknown_fields(stored: object, parsed: object) -> Iterator[str]:
    """Yield the names of the stored fields that parsing dropped.

    Null ones are ignored, because a later release writes null for a new field that is not set.
    """
    if isinstance(stored, dict):
        known: Any = vars(parsed) if is_dataclass(parsed) else parsed
        for name, value in stored.items():
            if name not in known and value is not None:
                yield name
            elif isinstance(value, dict | list):
                yield from _unknown_fields(value, known[name])
    elif isinstance(stored, list) and isinstance(parsed, tuple):
        for value, item in zip(stored, parsed, strict=True):
            yield from _unknown_fields(value, item)


def _unsupported(store: Store, key: str, what: str) -> Unsupported:
    return Unsupported(
        f"{key} in {store.url} has {what}, which fidfleet {VERSION} does not understand. It has "
        "been kept. If a newer release wrote it, upgrade; if not, see: fidfleet store check"
    )
