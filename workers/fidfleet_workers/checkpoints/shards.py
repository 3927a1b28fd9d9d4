"""Weights split over several files, with an index that says which file has which tensor."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fidfleet_workers.checkpoints.errors import ReadFailure

INDEX = re.compile(r"(?P<stem>.+)\.(safetensors|bin)\.index(?P<variant>\.\w+)?\.json")
SHARD = re.compile(r".*-\d{5}-of-(?!00001)\d{5,6}(\.\w+)?\.(safetensors|bin)")
GIVE_THE_FOLDER = "Give the folder that holds the index and all the shards."


def shards_of(index: Path) -> dict[Path, list[str]]:
    """Map each shard's path to the names of the tensors that the index file lists for it."""
    names: dict[str, list[str]] = {}
    for tensor, file in json.loads(index.read_bytes())["weight_map"].items():
        names.setdefault(file, []).append(tensor)
    return {file_beside(index, file): tensors for file, tensors in names.items()}


def read_shards(index: Path, read_file: Callable[[Path], Any]) -> dict[str, Any]:
    """Read each shard that `index` lists with `read_file`, and merge them into one state dict."""
    state: dict[str, Any] = {}
    for shard, expected in shards_of(index).items():
        part = read_file(shard)
        wrong = [name for name in expected if name not in part] + [n for n in part if n in state]
        if wrong:
            raise ReadFailure(
                f"does not agree with {shard.name} about where {wrong[0]} is. The files may be "
                "from different saves. Save the model again, into an empty folder."
            )
        state |= part
    return state


def file_beside(index: Path, name: str) -> Path:
    """Return the path of the file `name` that an index lists. It must be in the index's folder."""
    path = index.parent / name
    # In the Hugging Face cache, the index and its shards are all links into one other folder.
    folders = index.parent.resolve(), index.resolve().parent
    if Path(name).name != name or path.resolve().parent not in folders:
        raise ReadFailure(
            f"names {name}, which is outside its folder. "
            "Put the shards beside the index, and list them by their file names alone."
        )
    if not path.is_file():
        raise ReadFailure(f"is an index of shards, and {name} is not beside it. {GIVE_THE_FOLDER}")
    return path
