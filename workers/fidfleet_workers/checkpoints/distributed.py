"""Reads the folders that torch.distributed.checkpoint writes.

Torch's own reader passes `.metadata` to pickle.load, which could run code, so the format is parsed
here instead. The metadata says where each chunk of each tensor is, and each chunk is a small
torch.save file.
"""

import io
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from fidfleet_workers.checkpoints.errors import ReadFailure, expands_too_much
from fidfleet_workers.checkpoints.pickles import read_pickle
from fidfleet_workers.checkpoints.shards import file_beside
from fidfleet_workers.checkpoints.tensors import build_tensor
from fidfleet_workers.checkpoints.torch_files import read_archive

METADATA = ".metadata"
_CONVERT = (
    "Convert the folder to one file with `python -m torch.distributed.checkpoint.format_utils "
    "dcp_to_torch FOLDER FILE`, and give that."
)

Chunk = tuple[tuple[int, ...], Any]
"""The offset of a chunk in its tensor, and the chunk."""


def read_distributed(path: Path) -> dict[Any, Any]:
    """Read the state that the `.metadata` file at `path` describes, nested as it was saved."""
    metadata = read_pickle(io.BytesIO(path.read_bytes()), build_tensor).attributes
    nesting = metadata.get("planner_data") or {}
    state: dict[Any, Any] = {}
    chunks = _read_chunks(path, metadata["storage_data"])
    for name, entry in metadata["state_dict_metadata"].items():
        size = entry.attributes.get("size")  # None for an entry that is not a tensor
        *outer, last = map(_key_to_text, nesting.get(name, (name,)))
        container = state
        for key in outer:
            container = container.setdefault(key, {})
        parts = chunks[name]
        container[last] = parts[0][1] if size is None else _join_chunks(name, size, parts)
    return state


def _read_chunks(path: Path, locations: dict[Any, Any]) -> dict[str, list[Chunk]]:
    files: dict[Path, memoryview] = {}
    chunks = defaultdict(list)
    total = 0
    for index, entry in locations.items():
        location = entry.attributes
        file = file_beside(path, location["relative_path"])
        if location.get("transform_descriptors") or file.suffix == ".safetensors":
            raise ReadFailure(f"describes chunks that are not plain torch.save files. {_CONVERT}")
        if file not in files:
            files[file] = _memory_map(file)
        data = files[file][location["offset"] : location["offset"] + location["length"]]
        total += len(data)
        if total > sum(map(len, files.values())):
            raise expands_too_much()
        chunk = read_archive(io.BytesIO(data), data)
        if isinstance(chunk, torch.Tensor) and chunk.numel() > max(len(data), 1 << 16):
            raise expands_too_much()
        name = _key_to_text(index.attributes["fqn"])
        chunks[name].append((index.attributes.get("offset"), chunk))
    return chunks


def _memory_map(file: Path) -> memoryview:
    """Memory-map a file. Python's mmap would keep it open, and there is a file for every rank."""
    mapped = torch.from_file(str(file), shared=False, size=file.stat().st_size, dtype=torch.uint8)
    return mapped.numpy().data


def _join_chunks(name: str, size: tuple[int, ...], chunks: list[Chunk]) -> torch.Tensor:
    if not all(isinstance(length, int) for length in size):
        raise ValueError("a tensor's size is not made of whole numbers")
    first: torch.Tensor = chunks[0][1]
    if len(chunks) == 1 and first.shape == size:
        return first
    if sum(chunk.numel() for _, chunk in chunks) == math.prod(size):
        whole, filled = torch.empty(size, dtype=first.dtype), torch.zeros(size, dtype=torch.bool)
        for offset, chunk in chunks:
            region = tuple(slice(a, a + n) for a, n in zip(offset, chunk.shape, strict=True))
            whole[region], filled[region] = chunk, True
        if filled.all():
            return whole
    raise ReadFailure(f"lacks part of {name}. Save the checkpoint again, from every rank.")


def _key_to_text(key: object) -> str:
    if not isinstance(key, str | int):
        raise ValueError("a name is neither a string nor a number")
    return str(key)
