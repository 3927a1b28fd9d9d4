"""Finds the files at a local path or an S3 URL."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TypeAlias

from fidfleet_storage.errors import BadInput
from fidfleet_workers.sources import limits

if TYPE_CHECKING:
    from fidfleet_workers.sources.remote import RemoteFile

File: TypeAlias = "Path | RemoteFile"


def find(location: str) -> tuple["File | None", Mapping[str, File]]:
    """The file at `location`, or else the files under it by their relative names."""
    if location.startswith("s3://"):
        from fidfleet_workers.sources import remote  # boto3 is slow to import

        single, files = remote.find(location)
        if single is None and not files:
            raise BadInput(f"There is nothing at {location}. Check the URL.")
        return single, files
    path = Path(location).expanduser().absolute()
    if not location or not os.path.exists(path):
        raise BadInput(f"{location or 'An empty path'} does not exist. Check the path.")
    return (None, walk(path)) if path.is_dir() else (path, {})


def open_file(file: File) -> BinaryIO:
    return file.open("rb") if isinstance(file, Path) else file.open()


def size_of(file: File) -> int:
    if isinstance(file, Path):
        return file.stat().st_size if file.exists() else 0  # a broken link is reported on reading
    return file.size


def walk(root: Path) -> dict[str, Path]:
    """The files under a folder. Links are followed, but no folder is entered twice."""
    files: dict[str, Path] = {}
    entered: set[tuple[int, int]] = set()
    # Linked folders go last, so that a folder known by two names keeps its real one.
    real, linked = [("", root)], list[tuple[str, Path]]()
    while real or linked:
        prefix, folder = real.pop() if real else linked.pop(0)
        try:
            status = folder.stat()
            if (status.st_dev, status.st_ino) in entered:
                continue
            entered.add((status.st_dev, status.st_ino))
            for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
                if entry.is_dir():
                    inner = f"{prefix}{entry.name}/", folder / entry.name
                    (linked if entry.is_symlink() else real).append(inner)
                elif entry.is_file() or entry.is_symlink():  # a broken link must not go unseen
                    files[prefix + entry.name] = folder / entry.name
        except OSError as error:
            raise BadInput(f"Cannot list {folder}: {error.strerror}. Check the path.") from error
        limits.check_count(str(root), len(files))
    return files
