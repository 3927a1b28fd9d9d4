"""Finds the files at a local path or an S3 URL, which may be a glob pattern."""

import glob
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TypeAlias

from fidfleet_storage.errors import BadInput
from fidfleet_workers.sources import limits
from fidfleet_workers.sources.allowlist import AllowedSources
from fidfleet_workers.sources.names import is_hidden, matches_glob, split_pattern

if TYPE_CHECKING:
    from fidfleet_workers.sources.remote import RemoteFile

File: TypeAlias = "Path | RemoteFile"


@dataclass(frozen=True)
class ResolvedLocation:
    """The file or files found at a location.

    Attributes:
        folder: The location as given or, for a pattern, the folder before its first wildcard.
        single: The file, if the location is one file.
        files: Otherwise, the files by their paths relative to `folder`.
        by_pattern: Whether the files were selected by a pattern.
    """

    folder: str
    single: "File | None" = None
    files: Mapping[str, File] = field(default_factory=dict)
    by_pattern: bool = False


def find(location: str, allowed: AllowedSources | None = None) -> ResolvedLocation:
    """Find the files at a path or an S3 URL, or raise `BadInput` if there is nothing there.

    `location` is treated as a pattern only if nothing has that exact name. If `allowed` is given, a
    path, URL or link that leads outside it is refused before it is read.
    """
    is_remote = location.startswith("s3://")
    folder, pattern = split_pattern(location)
    if allowed and (is_remote or not pattern):
        allowed.check(location)
    found = _on_s3(location) if is_remote else _on_disk(location, allowed)
    if found:
        return found
    if not pattern and is_remote:
        raise BadInput(f"There is nothing at {location}. Check the URL.")
    if not pattern:
        raise BadInput(f"{location or 'An empty path'} does not exist. Check the path.")
    if allowed:
        allowed.check(folder or ".")
    if is_remote:
        files = _matching_on_s3(folder, pattern)
    else:
        files = _matching_on_disk(Path(folder).expanduser().absolute(), pattern, allowed)
    if not files:
        raise BadInput(f"Nothing matches {location}. Check the pattern.")
    return ResolvedLocation(folder, files=files, by_pattern=True)


def find_all(locations: Sequence[str]) -> ResolvedLocation:
    """Find the files at several locations, named relative to the folder that has them all."""
    files: dict[str, File] = {}
    places = []
    for location in locations:
        found = find(location)
        is_url = "://" in location
        place = (
            found.folder.rstrip("/")
            if is_url
            else os.path.abspath(os.path.expanduser(found.folder))
        )
        inside = {f"{place}/{name}": file for name, file in found.files.items()}
        for name, file in ({place: found.single} if found.single else inside).items():
            if name in files:
                raise BadInput(f"{name} is in the list of paths twice. Give each image once.")
            files[name] = file
        places.append(place.split("/")[: -1 if found.single else None])
        limits.check_count("The list of paths", len(files))
    common = os.path.commonprefix(places)  # noqa: RUF071  (it compares whole parts of the paths)
    for parts in places:
        if is_hidden("/".join(parts[len(common) :])):
            raise BadInput(
                f"The list of paths has files in the hidden folder {'/'.join(parts)}, which are "
                "usually copies. Leave them out, or give that folder a plain name."
            )
    folder = "/".join(common)
    relative = {name.removeprefix(f"{folder}/"): file for name, file in files.items()}
    return ResolvedLocation(folder, files=relative, by_pattern=True)


def open_file(file: File) -> BinaryIO:
    """Open a local or remote file for binary reading."""
    return file.open("rb") if isinstance(file, Path) else file.open()


def size_of(file: File) -> int:
    """Return a file's size in bytes. A broken link counts as 0, and is reported when it is read."""
    if isinstance(file, Path):
        return file.stat().st_size if file.exists() else 0
    return file.size


def walk(root: Path, allowed: AllowedSources | None = None) -> dict[str, Path]:
    """List the files under `root`, by their paths relative to it.

    Links are followed, but no folder is entered twice. Linked folders are visited last, so that a
    folder reachable by two names is listed under its real one. If `allowed` is given, a link that
    leads outside it is refused.
    """
    files: dict[str, Path] = {}
    entered: set[tuple[int, int]] = set()
    real, linked = [("", root)], list[tuple[str, Path]]()
    while real or linked:
        prefix, folder = real.pop() if real else linked.pop(0)
        try:
            status = folder.stat()
            if (status.st_dev, status.st_ino) in entered:
                continue
            entered.add((status.st_dev, status.st_ino))
            for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
                path = folder / entry.name
                if entry.is_symlink():
                    _check_readable(path, allowed)
                if entry.is_dir():
                    (linked if entry.is_symlink() else real).append((f"{prefix}{path.name}/", path))
                elif entry.is_file() or entry.is_symlink():  # keep broken links, to report them
                    files[prefix + entry.name] = path
        except OSError as error:
            raise BadInput(f"Cannot list {folder}: {error.strerror}. Check the path.") from error
        limits.check_count(str(root), len(files))
    return files


def _on_disk(location: str, allowed: AllowedSources | None) -> ResolvedLocation | None:
    path = Path(location).expanduser().absolute()
    if not location or not os.path.exists(path):
        return None
    _check_readable(path, allowed)
    single, files = (None, walk(path, allowed)) if path.is_dir() else (path, {})
    return ResolvedLocation(location, single, files)


def _matching_on_disk(
    folder: Path, pattern: str, allowed: AllowedSources | None
) -> dict[str, Path]:
    if "**" in pattern:  # glob would loop on a link to a parent folder
        found = walk(folder, allowed)
        return {name: path for name, path in found.items() if matches_glob(name, pattern)}
    files: dict[str, Path] = {}
    for name in glob.glob(pattern, root_dir=folder):
        _check_readable(path := folder / name, allowed)
        if path.is_dir():
            files |= {f"{name}/{inner}": file for inner, file in walk(path, allowed).items()}
        else:
            files[name] = path
    return files


def _check_readable(path: Path, allowed: AllowedSources | None) -> None:
    if allowed:
        allowed.check(path)
    if os.path.exists(path) and not (path.is_file() or path.is_dir()):
        raise BadInput(
            f"{path} is a pipe or a device, and reading it might never end. "
            "Remove it, or save its output as a regular file."
        )


def _on_s3(url: str) -> ResolvedLocation | None:
    from fidfleet_workers.sources import remote  # boto3 is slow to import

    single, files = remote.find(url)
    return ResolvedLocation(url, single, files) if single or files else None


def _matching_on_s3(folder: str, pattern: str) -> Mapping[str, File]:
    found = _on_s3(folder)
    return {n: file for n, file in found.files.items() if matches_glob(n, pattern)} if found else {}
