"""Reads a checkpoint file or folder into nested containers of tensors."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch

from fidfleet_storage.errors import FidfleetError
from fidfleet_workers.checkpoints import shards
from fidfleet_workers.checkpoints.distributed import METADATA, read_distributed
from fidfleet_workers.checkpoints.errors import ReadFailure, WeightsUnreadable
from fidfleet_workers.checkpoints.names import is_training_state
from fidfleet_workers.checkpoints.torch_files import read_torch_file

_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".pt2"}


def read_checkpoint(path: Path) -> object:
    """Read what was saved in a file or folder, without running any pickled code.

    A folder with several weights files gives a dict, keyed by each file's dotted relative path.
    """
    with wrap_read_errors(path):
        return _read_folder(path) if path.is_dir() else _read_file(path)


def size_on_disk(path: Path) -> int:
    """Return a checkpoint's size in bytes. For an index file, count all the files beside it."""
    if path.is_file() and not _is_index(path):
        return path.stat().st_size
    files = path.rglob("*") if path.is_dir() else path.parent.iterdir()
    return sum(file.stat().st_size for file in files if file.is_file())


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Turn a failure inside the block into a `WeightsUnreadable` whose message names `path`."""
    name = f"{path.parent.name}/{path.name}" if path.name == METADATA else path.name
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns about views of read-only bytes
            yield
    except (FidfleetError, MemoryError):
        raise
    except ReadFailure as error:
        raise WeightsUnreadable(f"{name} {error}") from error
    except (FileNotFoundError, PermissionError) as error:
        raise WeightsUnreadable(
            f"Cannot open {path} ({error.strerror or 'no such file'}). Check the path."
        ) from error
    except Exception as error:
        raise WeightsUnreadable(
            f"{name} is not a checkpoint that can be read ({type(error).__name__}). It may be "
            "cut off, or still being written. Give a whole torch.save or safetensors file."
        ) from error


def _is_index(path: Path) -> bool:
    return path.name == METADATA or bool(shards.INDEX.fullmatch(path.name))


def _read_file(path: Path) -> object:
    with path.open("rb") as file:
        start = file.read(9)
    if path.name == METADATA:
        return read_distributed(path)
    if path.suffix == ".distcp":
        raise ReadFailure(
            "is one rank's part of a torch.distributed.checkpoint. "
            f"Give the whole folder, with its hidden {METADATA} file."
        )
    if start.lstrip().startswith(b"{") and b"\0" not in start:
        return shards.read_shards(path, _read_weights)
    return _read_weights(path)


def _read_weights(path: Path) -> object:
    """Read a safetensors or torch file, telling them apart by content."""
    with wrap_read_errors(path):
        with path.open("rb") as file:
            start = file.read(9)
        if start[7:] == b"\0{":  # safetensors starts with an 8-byte length, then a JSON header
            return safetensors.torch.load_file(path)
        return read_torch_file(path)


def _read_folder(folder: Path) -> object:
    files = _weights_files(folder)
    stems = Counter(_stem(file.relative_to(folder)) for file in files)
    contents = {}
    for file in files:
        relative = file.relative_to(folder)
        name = stem if stems[stem := _stem(relative)] == 1 else ".".join(relative.parts)
        try:
            contents[name] = read_checkpoint(file)
        except WeightsUnreadable as error:
            if not is_training_state(file.stem):
                raise WeightsUnreadable(
                    f"{error} If the weights are in another file of {folder.name}, give that file."
                ) from error
    if not contents:
        listed = ", ".join(sorted(each.name for each in folder.iterdir())[:8]) or "nothing"
        raise ReadFailure(
            f"is a folder with no torch or safetensors file: it has {listed}. "
            "Give the file that has the weights, or its folder."
        )
    return contents if len(contents) > 1 else next(iter(contents.values()))


def _weights_files(folder: Path) -> list[Path]:
    """List the weights files, in subfolders too. An index is listed in place of its shards."""
    files = [
        file
        for file in sorted(folder.rglob("*"))
        if file.is_file()
        and not any(
            part.startswith((".", "__MACOSX")) and part != METADATA
            for part in file.relative_to(folder).parts
        )
    ]
    indexed: set[Path] = set()
    for file in files:
        if shards.INDEX.fullmatch(file.name):
            with wrap_read_errors(file):
                indexed.update(shards.shards_of(file))
    for file in files:
        if shards.SHARD.fullmatch(file.name) and file not in indexed:
            raise ReadFailure(
                f"has the shard {file.name}, which no index lists. {shards.GIVE_THE_FOLDER}"
            )
        if file.suffix == ".distcp" and not file.with_name(METADATA).is_file():
            raise ReadFailure(
                f"is a torch.distributed.checkpoint that lacks its hidden {METADATA} file. "
                "Wait until the save has finished, or copy the folder with its hidden files."
            )
    return [
        file
        for file in files
        if file not in indexed
        and (_is_index(file) or file.suffix in _SUFFIXES or file.name.endswith(".pth.tar"))
    ]


def _stem(relative: Path) -> str:
    """Return a file's key within its folder: unet_ema/model.safetensors is unet_ema.model."""
    if relative.name == METADATA:
        return ".".join(relative.parent.parts) or "distributed"
    index = shards.INDEX.fullmatch(relative.name)
    stem = index["stem"] + (index["variant"] or "") if index else relative.stem
    return ".".join([*relative.parent.parts, stem])
