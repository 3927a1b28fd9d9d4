"""Reads files from torch.save (a zip archive, or consecutive pickles before 1.6) or pickle.dump."""

import io
import mmap
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, cast

import torch

from fidfleet_workers.checkpoints import errors, tensors
from fidfleet_workers.checkpoints.pickles import Build, read_pickle
from fidfleet_workers.checkpoints.placeholders import Global, Placeholder, stylegan_pickle

_OLD_FORMAT_MAGIC = 0x1950A86A20F9469CFC6C
_MAX_COMPRESSED_PICKLE_BYTES = 1 << 20


def read_torch_file(path: Path) -> Any:
    """Read a file from torch.save or pickle.dump, refusing one that is a whole pickled module."""
    with path.open("rb") as file:
        # A copy-on-write map reads bytes lazily, and keeps writes to a tensor out of the file.
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        if mapped[:2] == b"PK":
            content = read_archive(file, memoryview(mapped))
        else:
            content = _read_pickles(cast(IO[bytes], mapped), memoryview(mapped))
    if isinstance(content, Placeholder) and content.is_module:
        raise errors.unsafe_pickle(content.name)
    return content


def read_archive(file: IO[bytes], data: memoryview) -> Any:
    """Read torch.save's zip format.

    `file` and `data` must hold the same bytes. `file` is used to parse the archive, and the tensors
    are views of `data`.
    """
    with zipfile.ZipFile(file) as archive:
        records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        _reject_programs(records)
        if sum(info.compress_size for info in records.values()) > len(data):
            raise errors.expands_too_much()

        def contents(name: str) -> memoryview:
            info = records[name]
            if info.compress_type != zipfile.ZIP_STORED:
                if info.compress_type != zipfile.ZIP_DEFLATED or name.startswith("data/"):
                    raise errors.ReadFailure(
                        "has been repacked with compression, which torch.save never uses. "
                        "Give the original file, or load this one and save it again."
                    )
                if info.file_size > _MAX_COMPRESSED_PICKLE_BYTES:
                    raise errors.expands_too_much()
                with archive.open(info) as record:
                    return memoryview(record.read(info.file_size))
            # The data follows a 30-byte zip header and two fields whose lengths end that header.
            lengths = struct.unpack_from("<HH", data, info.header_offset + 26)
            start = info.header_offset + 30 + sum(lengths)
            return data[start : start + info.compress_size]

        big_endian = "byteorder" in records and bytes(contents("byteorder")) == b"big"
        build = _builder(lambda key: contents(f"data/{key}"), big_endian)
        return read_pickle(io.BytesIO(contents("data.pkl")), build)


def _reject_programs(records: dict[str, zipfile.ZipInfo]) -> None:
    if "constants.pkl" in records:
        kind, loader = "a TorchScript program", "torch.jit.load"
    elif {"archive_format", "serialized_exported_program.json"} & {
        info.filename.rpartition("/")[2] for info in records.values()
    }:
        kind, loader = "a .pt2 program from torch.export", "torch.export.load"
    else:
        return
    raise errors.ReadFailure(
        f"is {kind}, which holds code as well as weights and is read by {loader}. "
        f"Save the model's state_dict; or, {errors.LOAD_IT_YOURSELF}"
    )


def _builder(contents: Callable[[str], memoryview], big_endian: bool = False) -> Build:
    """Make a `Build` function that gets each storage's bytes by calling `contents` with its key."""
    storages: dict[str, tensors.Storage] = {}

    def build(call: Placeholder) -> object:
        match call.name, call.arguments:
            case "persistent", (("storage", Global() as kind, str(key), _, _, *view),):
                if key not in storages:
                    dtype = tensors.storage_dtype(kind)
                    if big_endian and "Untyped" in kind.name:
                        raise ValueError("bytes of an unknown dtype cannot be swapped")
                    data = tensors.to_bytes_tensor(contents(key), dtype.itemsize)
                    if big_endian:  # reverse the bytes of each number
                        data = data.view(-1, dtype.to_real().itemsize).flip(1).flatten()
                    storages[key] = tensors.Storage(data, dtype)
                return _slice(storages[key], *view[0][1:]) if view and view[0] else storages[key]
            case "persistent", (("module", kind, *_),):  # old format: a class with its source
                return kind
        return tensors.build_tensor(call)

    return build


def _slice(storage: tensors.Storage, offset: int, count: int) -> tensors.Storage:
    size = storage.dtype.itemsize
    return tensors.Storage(storage.data[offset * size : (offset + count) * size], storage.dtype)


def _read_pickles(file: IO[bytes], data: memoryview) -> Any:
    def build(call: Placeholder) -> object:
        match call.name, call.arguments:
            # pickle.dump writes each tensor's storage as a whole file of the old format.
            case "torch.storage._load_from_bytes", (bytes(saved),):
                inner = io.BytesIO(saved)
                read_pickle(inner, tensors.build_tensor)
                return _read_old_format(inner, memoryview(saved))
        return tensors.build_tensor(call)

    first = read_pickle(file, build)
    if isinstance(first, int) and first == _OLD_FORMAT_MAGIC:
        return _read_old_format(file, data)
    if not isinstance(first, dict | list | tuple | Placeholder):
        raise ValueError("the file is not a pickle of weights")
    if isinstance(first, dict) and getattr(first.get("G_ema"), "is_module", False):
        raise stylegan_pickle()
    return first


def _read_old_format(file: IO[bytes], data: memoryview) -> Any:
    """Read the format from before torch 1.6, with `file` positioned after the magic number.

    What follows is a version, system details, the content, the storages' keys and their bytes. The
    content is read twice, because a storage's offset depends on the dtypes of those before it, and
    only the content gives the dtypes.
    """
    dtypes: dict[str, torch.dtype] = {}

    def record_dtype(call: Placeholder) -> object:
        match call.name, call.arguments:
            case "persistent", (("storage", Global() as kind, str(key), *_),):
                dtypes.setdefault(key, tensors.storage_dtype(kind))
            case "persistent", (("module", kind, *_),):
                return kind
        return call

    for _ in range(2):
        read_pickle(file, record_dtype)
    content_start = file.tell()
    read_pickle(file, record_dtype)
    keys = read_pickle(file, record_dtype)
    position, stored = file.tell(), {}
    for key in keys:
        if not isinstance(key, str):
            raise ValueError("a storage's key is not a string")
        (count,) = struct.unpack_from("<Q", data, position)
        start, position = position + 8, position + 8 + count * dtypes[key].itemsize
        if position > len(data):
            raise EOFError
        stored[key] = data[start:position]
    file.seek(content_start)
    return read_pickle(file, _builder(stored.__getitem__))
