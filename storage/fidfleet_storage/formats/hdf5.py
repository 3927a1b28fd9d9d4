"""Arrays as HDF5 objects that carry the format version and a checksum.

The checksum is in HDF5's user block, a header that every HDF5 tool skips. It covers the
object's key and the rest of its bytes, so a damaged or misplaced file is never parsed.
"""

import hashlib
import io
from collections.abc import Mapping

import h5py
import numpy as np

from fidfleet_storage import FORMAT
from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import Damaged, Discarded
from fidfleet_storage.formats.documents import read_checked

_HEADER_BYTES = 512


def encode(key: str, datasets: Mapping[str, tuple[np.ndarray, str]], **attributes: object) -> bytes:
    """Return the bytes of an HDF5 file that is to be stored under `key`.

    Args:
        key: The object's key, which the checksum covers.
        datasets: By name, each array with a description for people who open the file.
        attributes: The HDF5 attributes of the file itself.
    """
    buffer = io.BytesIO()
    with h5py.File(buffer, "w", userblock_size=_HEADER_BYTES) as file:
        file.attrs.update(fidfleet_format=FORMAT, **attributes)
        for name, (array, description) in datasets.items():
            file.create_dataset(name, data=array).attrs["description"] = description
    with buffer.getbuffer() as view:
        view[:_HEADER_BYTES] = _header(key, view)
    return buffer.getvalue()


def read(store: Store, key: str) -> h5py.File:
    """Open a stored file. Raise `Missing` if it is absent, or `Damaged` on a bad checksum."""
    data = read_checked(store, key, lambda raw: raw if raw.startswith(_header(key, raw)) else None)
    return h5py.File(io.BytesIO(data), "r")


def read_or_discard(store: Store, key: str) -> h5py.File:
    """Open a stored file as `read` does, but delete a damaged one and raise `Discarded`.

    Use it only for what can be recomputed. Objects are write-once, so the key must be freed first.
    """
    try:
        return read(store, key)
    except Damaged:
        store.delete(key)
        raise Discarded(f"{key} in {store.url} was damaged and has been deleted.") from None


def _header(key: str, whole: bytes | memoryview) -> bytes:
    checksum = hashlib.sha256(key.encode())
    checksum.update(memoryview(whole)[_HEADER_BYTES:])
    return f"fidfleet {FORMAT} sha256 {checksum.hexdigest()}\n".encode().ljust(_HEADER_BYTES, b"\0")
