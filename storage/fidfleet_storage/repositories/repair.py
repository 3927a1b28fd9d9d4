"""Finds the objects of a store that cannot be read, and repairs the records that allow it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from fidfleet_storage.backends.store import Store
from fidfleet_storage.blobs.bundles import mark_incomplete, read_chunk
from fidfleet_storage.digest import canonical, sha256
from fidfleet_storage.errors import BadInput, Damaged, Missing, Unreadable, Unsupported
from fidfleet_storage.formats import documents, hdf5, keys
from fidfleet_storage.formats.layout import content_of, list_keys
from fidfleet_storage.prefetch import prefetch_map
from fidfleet_storage.records.objects import Manifest

_PROOF_DIGITS = 16  # leading digits of the checksum that must survive to verify a record
_RECORD_FIELD = '"record":'

State = Literal["repairable", "edited", "damaged", "unsupported"]


@dataclass(frozen=True)
class Fault:
    """An object that cannot be read, and its `state`, which is one of these.

    "repairable": only the JSON around the record is damaged, and the checksum still matches it.
    "edited": it holds a valid record, which may not be the one that was written.
    "damaged": it holds nothing that can be read.
    "unsupported": a newer release may have written it.
    """

    key: str
    state: State


def find_faults(store: Store, with_data: bool) -> Iterator[Fault]:
    """Check every record in the store, and yield those that cannot be read.

    With `with_data`, features, statistics and uploaded inputs are checked too.
    """
    names = [
        key
        for key in list_keys(store, "")
        if (with_data or isinstance(content_of(key), type)) and not key.startswith(keys.LOCKS)
    ]
    return filter(None, prefetch_map(lambda key: fault_of(store, key), names, 8))


def fault_of(store: Store, key: str) -> Fault | None:
    """Check one object, and return its fault, or None if it is intact or absent."""
    content = content_of(key)
    try:
        if isinstance(content, type):
            documents.read(store, key, content)
        elif content == "hdf5":
            hdf5.read(store, key).close()
        elif content == "chunk":
            read_chunk(store, key.removeprefix(keys.CHUNKS))
    except Missing:
        return None
    except Unsupported:
        return Fault(key, "unsupported")
    except Damaged:
        data = store.get(key)
        record = _salvaged(data, content) if isinstance(content, type) else None
        if record is None:
            return Fault(key, "damaged")
        proven = sha256(canonical(record))[:_PROOF_DIGITS].encode() in data
        return Fault(key, "repairable" if proven else "edited")
    return None


def repair(store: Store, fault: Fault) -> None:
    """Rewrite the record in a damaged object with a new checksum. The old bytes are set aside."""
    content = content_of(fault.key)
    if fault.state not in ("repairable", "edited") or not isinstance(content, type):
        raise BadInput(
            f"{fault.key} holds no record that this release can read. Put it back from a backup, "
            f"or run: fidfleet store set-aside {fault.key}"
        )
    record = _salvaged(store.get(fault.key), content)
    documents.set_aside(store, fault.key)
    documents.write(store, fault.key, record)


def set_aside(store: Store, fault: Fault) -> str:
    """Move a faulty object out of use, and return the key under which its bytes are kept.

    Bundles that use a faulty chunk are marked incomplete, so that their next upload restores it.
    """
    if content_of(fault.key) == "chunk":
        for key in list_keys(store, keys.BUNDLES):
            if content_of(key) is Manifest and _uses_chunk(store, key, fault.key):
                mark_incomplete(store, key.removeprefix(keys.BUNDLES).removesuffix(".json"))
    return documents.set_aside(store, fault.key)


def _uses_chunk(store: Store, manifest: str, chunk: str) -> bool:
    try:
        return chunk in map(keys.chunk, documents.read(store, manifest, Manifest).chunks)
    except (Missing, Unreadable):
        return False


def _salvaged(data: bytes, kind: type) -> object:
    """The record in a damaged object as JSON, or None if it is no longer a valid `kind`."""
    try:
        text = data.decode().partition(_RECORD_FIELD)[2].lstrip()
        record, _ = json.JSONDecoder().raw_decode(text)
        documents.from_json(kind, record)
    except ValueError:
        return None
    return record
