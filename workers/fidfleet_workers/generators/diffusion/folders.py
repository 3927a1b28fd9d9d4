"""A checkpoint or asset as a list of file names, wherever its bytes are."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from fidfleet_storage.errors import BadInput

INDEX = "model_index.json"


class Folder(Protocol):
    @property
    def names(self) -> Collection[str]:
        """Relative file names with forward slashes; `[""]` for a single file."""

    def read(self, name: str) -> bytes:
        """A whole file. Only small JSON files are asked for."""


@dataclass(frozen=True)
class LocalFolder:
    path: Path

    @property
    def names(self) -> list[str]:
        if not self.path.is_dir():
            return [""]
        files = (file for file in self.path.rglob("*") if file.is_file())
        return [file.relative_to(self.path).as_posix() for file in files]

    def read(self, name: str) -> bytes:
        return (self.path / name).read_bytes()


@dataclass(frozen=True, eq=False)
class Source:
    """A folder and the role that it has in a request."""

    role: str  # "checkpoint", or the name of an asset
    folder: Folder

    @property
    def on_hub(self) -> bool:
        return bool(getattr(self.folder, "on_hub", False))

    def label(self, name: str = "") -> str:
        """What messages call this input, or one file or subfolder of it."""
        option = "--checkpoint" if self.role == "checkpoint" else f"--asset {self.role}"
        return f"{name} in {option}" if name else option

    def json(self, name: str) -> dict[str, Any]:
        try:
            value = json.loads(self.folder.read(name))
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, dict):
            raise BadInput(f"{self.label(name)} is not a JSON object. Save or download it again.")
        return value


def first_few(names: Collection[str]) -> str:
    """Up to three names for a message, and how many more there are."""
    shown = ", ".join(sorted(names)[:3])
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more"
