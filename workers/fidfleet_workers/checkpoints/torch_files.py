"""The formats of torch.save (a zip archive, or pickles in a row before 1.6) and of pickle.dump."""

import io
import mmap
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, cast

import torch

from fidfleet_workers.checkpoints.errors import LOAD_IT_YOURSELF, Unreadable, runs_code, unfolds
from fidfleet_workers.checkpoints.pickles import Build, read_pickle
from fidfleet_workers.checkpoints.placeholders import Global, Placeholder, stylegan_pickle
from fidfleet_workers.checkpoints.tensors import (
    Storage,
    build_tensor,
    storage_dtype,
    to_bytes_tensor,
)

_OLD_FORMAT_MAGIC = 0x1950A86A20F9469CFC6C
_LARGEST_COMPRESSED_PICKLE = 1 << 20


def read_torch_file(path: Path) -> Any:
    with path.open("rb") as file:
        # Bytes are read only as they are used, and writing to a tensor leaves the file as it is.
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        if mapped[:2] == b"PK":
            content = read_archive(file, memoryview(mapped))
        else:
            content = _read_pickles(cast(IO[bytes], mapped), memoryview(mapped))
    if isinstance(content, Placeholder) and content.is_module:
        raise runs_code(content.name)
    return content


def read_archive(file: IO[bytes], data: memoryview) -> Any:
    """`file` and `data` hold the same bytes. The tensors are views of `data`."""
    with zipfile.ZipFile(file) as archive:
        records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        _check_is_state(records)
        if sum(info.compress_size for info in records.values()) > len(data):
            raise unfolds()

        def contents(name: str) -> memoryview:
            info = records[name]
            if info.compress_type != zipfile.ZIP_STORED:
                if info.compress_type != zipfile.ZIP_DEFLATED or name.startswith("data/"):
                    raise Unreadable(
                        "has been repacked with compression, which torch.save never uses. "
                        "Give the original file, or load this one and save it again."
                    )
                if info.file_size > _LARGEST_COMPRESSED_PICKLE:
                    raise unfolds()
                with archive.open(info) as record:
                    return memoryview(record.read(info.file_size))
            # A record's header has 30 bytes, the last four being the lengths of two more fields.
            lengths = struct.unpack_from("<HH", data, info.header_offset + 26)
            start = info.header_offset + 30 + sum(lengths)
            return data[start : start + info.compress_size]

        big_endian = "byteorder" in records and bytes(contents("byteorder")) == b"big"
        build = _builder(lambda key: contents(f"data/{key}"), big_endian)
        return read_pickle(io.BytesIO(contents("data.pkl")), build)


def _check_is_state(records: dict[str, zipfile.ZipInfo]) -> None:
    if "constants.pkl" in records:
        kind, loader = "a TorchScript program", "torch.jit.load"
    elif {"archive_format", "serialized_exported_program.json"} & {
        info.filename.rpartition("/")[2] for info in records.values()
    }:
        kind, loader = "a .pt2 program from torch.export", "torch.export.load"
    else:
        return
    raise Unreadable(
        f"is {kind}, which holds code as well as weights and is read by {loader}. "
        f"Save the model's state_dict; or, {LOAD_IT_YOURSELF}"
    )


def _builder(contents: Callable[[str], memoryview], big_endian: bool = False) -> Build:
    storages: dict[str, Storage] = {}

    def build(call: Placeholder) -> object:
        match call.name, call.arguments:
            case "persistent", (("storage", Global() as kind, str(key), _, _, *view),):
                if key not in storages:
                    dtype = storage_dtype(kind)
                    if big_endian and "Untyped" in kind.name:
                        raise ValueError("bytes of an unknown dtype cannot be swapped")
                    data = to_bytes_tensor(contents(key), dtype.itemsize)
                    storages[key] = Storage(_swapped(data, dtype) if big_endian else data, dtype)
                return _part_of(storages[key], *view[0][1:]) if view and view[0] else storages[key]
            case "persistent", (("module", kind, *_),):  # the old format adds a class's source
                return kind
        return build_tensor(call)

    return build


def _swapped(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return data.view(-1, dtype.to_real().itemsize).flip(1).flatten()


def _part_of(storage: Storage, offset: int, count: int) -> Storage:
    size = storage.dtype.itemsize
    return Storage(storage.data[offset * size : (offset + count) * size], storage.dtype)


def _read_pickles(file: IO[bytes], data: memoryview) -> Any:
    def build(call: Placeholder) -> object:
        match call.name, call.arguments:
            # pickle.dump writes each tensor's storage as a whole file of the old format.
            case "torch.storage._load_from_bytes", (bytes(saved),):
                inner = io.BytesIO(saved)
                read_pickle(inner, build_tensor)
                return _read_old_format(inner, memoryview(saved))
        return build_tensor(call)

    first = read_pickle(file, build)
    if isinstance(first, int) and first == _OLD_FORMAT_MAGIC:
        return _read_old_format(file, data)
    if not isinstance(first, dict | list | tuple | Placeholder):
        raise ValueError("the file is not a pickle of weights")
    if isinstance(first, dict) and getattr(first.get("G_ema"), "is_module", False):
        raise stylegan_pickle()
    return first


def _read_old_format(file: IO[bytes], data: memoryview) -> Any:
    """After the magic number come a version, system details, the content, and the storages."""
    dtypes: dict[str, torch.dtype] = {}

    def note_dtype(call: Placeholder) -> object:
        match call.name, call.arguments:
            case "persistent", (("storage", Global() as kind, str(key), *_),):
                dtypes.setdefault(key, storage_dtype(kind))
            case "persistent", (("module", kind, *_),):
                return kind
        return call

    for _ in range(2):
        read_pickle(file, note_dtype)
    content_start = file.tell()
    read_pickle(file, note_dtype)  # where a storage starts depends on the dtypes before it
    keys = read_pickle(file, note_dtype)
    position, stored = file.tell(), {}
    for key in map(_text, keys):
        (count,) = struct.unpack_from("<Q", data, position)
        start, position = position + 8, position + 8 + count * dtypes[key].itemsize
        if position > len(data):
            raise EOFError
        stored[key] = data[start:position]
    file.seek(content_start)
    return read_pickle(file, _builder(stored.__getitem__))


def _text(key: object) -> str:
    if not isinstance(key, str):
        raise ValueError("a storage's key is not a string")
    return key
