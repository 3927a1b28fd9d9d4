"""Reads the text and TOML files that users write."""

import tomllib
from pathlib import Path
from typing import Any

from fidfleet_storage.errors import BadInput


def read_text(path: Path) -> str:
    """Read UTF-8, with or without a byte order mark. Any other encoding is refused."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        if "\0" not in text:  # UTF-16 without a byte order mark decodes too, but holds NULs
            return text
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError:
        pass
    raise BadInput(f"{path} is not UTF-8 text. Save it again as UTF-8.")


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a TOML file, or raise `BadInput` with the line that is wrong."""
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise BadInput(f"{path} is not valid TOML: {error}. Correct that line.") from error
