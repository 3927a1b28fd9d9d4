"""Uniform access to the files of a checkpoint or asset, wherever they are stored."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from fidfleet_storage.errors import BadInput

INDEX = "model_index.json"


class Folder(Protocol):
    """A checkpoint or asset whose files can be listed and read by name."""

    @property
    def names(self) -> Collection[str]:
        """The relative file names, with forward slashes; `[""]` if the input is a single file."""

    def read(self, name: str) -> bytes:
        """Read a whole file. Only small JSON files are read this way."""


@dataclass(frozen=True)
class LocalFolder:
    """A `Folder` for a directory or single file on this machine."""

    path: Path

    @property
    def names(self) -> list[str]:
        """The names of all files under the path; `[""]` if the path is itself a file."""
        if not self.path.is_dir():
            return [""]
        files = (file for file in self.path.rglob("*") if file.is_file())
        return [file.relative_to(self.path).as_posix() for file in files]

    def read(self, name: str) -> bytes:
        """Read a whole file."""
        return (self.path / name).read_bytes()


@dataclass(frozen=True, eq=False)
class Source:
    """One input of a request: its folder, and whether it is the checkpoint or an asset."""

    role: str  # "checkpoint", or the name of an asset
    folder: Folder

    @property
    def on_hub(self) -> bool:
        """Whether the folder is a repository on the Hugging Face Hub."""
        return bool(getattr(self.folder, "on_hub", False))

    def label(self, name: str = "") -> str:
        """Name this input, or its file or subfolder `name`, for use in a message."""
        option = "--checkpoint" if self.role == "checkpoint" else f"--asset {self.role}"
        return f"{name} in {option}" if name else option

    def json(self, name: str) -> dict[str, Any]:
        """Parse a file as a JSON object, or raise BadInput."""
        try:
            value = json.loads(self.folder.read(name))
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, dict):
            raise BadInput(f"{self.label(name)} is not a JSON object. Save or download it again.")
        return value


def first_few(names: Collection[str]) -> str:
    """Format up to three names for a message, followed by a count of the rest."""
    shown = ", ".join(sorted(names)[:3])
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more"
