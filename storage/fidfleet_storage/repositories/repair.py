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

_PROOF_DIGITS = 16  # of the checksum, which must have survived
_RECORD_FIELD = '"record":'

State = Literal["repairable", "edited", "damaged", "unsupported"]


@dataclass(frozen=True)
class Fault:
    """An object that cannot be read.

    "repairable": only its wrapping is damaged, and the checksum still proves the record.
    "edited": it holds a valid record, which may not be the one that was written.
    "damaged": it holds nothing that can be read.
    "unsupported": a newer release may have written it.
    """

    key: str
    state: State


def find_faults(store: Store, with_data: bool) -> Iterator[Fault]:
    """Every record, and if `with_data` also the features, statistics and uploaded inputs."""
    names = [
        key
        for key in list_keys(store, "")
        if (with_data or isinstance(content_of(key), type)) and not key.startswith(keys.LOCKS)
    ]
    return filter(None, prefetch_map(lambda key: fault_of(store, key), names, 8))


def fault_of(store: Store, key: str) -> Fault | None:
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
    """Write the record that the object holds again, with a new checksum. The old bytes are kept."""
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
    """Go on without an object, and return the key under which its bytes are kept."""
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
