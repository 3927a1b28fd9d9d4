"""Arrays as HDF5 objects that carry the format version and a checksum.

The checksum stands in HDF5's user block, a header that every HDF5 tool skips. It covers the
object's key and the rest of its bytes, so a damaged or misplaced file is never parsed.
"""

import hashlib
import io
from collections.abc import Callable

import h5py
import numpy as np

from fidfleet_storage import FORMAT
from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import Damaged, Discarded
from fidfleet_storage.formats.documents import read_checked

_HEADER_BYTES = 512


def encode(key: str, fill: Callable[[h5py.File], None]) -> bytes:
    """The bytes of the object for `key`, with whatever `fill` puts into the file."""
    buffer = io.BytesIO()
    with h5py.File(buffer, "w", userblock_size=_HEADER_BYTES) as file:
        file.attrs["fidfleet_format"] = FORMAT
        fill(file)
    with buffer.getbuffer() as view:
        view[:_HEADER_BYTES] = _header(key, view)
    return buffer.getvalue()


def add(file: h5py.File, name: str, values: np.ndarray, description: str) -> None:
    """Add a dataset that explains itself to `h5dump`."""
    file.create_dataset(name, data=values).attrs["description"] = description


def read(store: Store, key: str) -> h5py.File:
    """Raise `Missing` if the object is absent, or `Damaged` if it fails its checksum."""
    data = read_checked(store, key, lambda data: data if is_intact(key, data) else None)
    return h5py.File(io.BytesIO(data), "r")


def read_or_discard(store: Store, key: str) -> h5py.File:
    """Only for what can be computed again: a damaged object is deleted, to make room for that."""
    try:
        return read(store, key)
    except Damaged:
        store.delete(key)
        raise Discarded(f"{key} in {store.url} was damaged and has been deleted.") from None


def is_intact(key: str, data: bytes) -> bool:
    return data[:_HEADER_BYTES] == _header(key, memoryview(data))


def _header(key: str, whole: memoryview) -> bytes:
    checksum = hashlib.sha256(key.encode())
    checksum.update(whole[_HEADER_BYTES:])
    return f"fidfleet {FORMAT} sha256 {checksum.hexdigest()}\n".encode().ljust(_HEADER_BYTES, b"\0")
