"""Classifies, sorts and joins the names of a set's files, and matches them to glob patterns."""

import glob
import re
import unicodedata
from collections.abc import Callable, Sequence
from enum import Enum, auto
from fnmatch import fnmatchcase, translate
from functools import lru_cache

_IMAGES = {"apng", "avif", "bmp", "gif", "jfif", "jp2", "jpe", "jpeg", "jpg", "pbm", "pgm", "png"}
_IMAGES |= {"pnm", "ppm", "tga", "tif", "tiff", "webp"}
_UNDECODABLE = {"arw", "cr2", "cr3", "dcm", "dng", "exr", "hdr", "heic", "heif", "jxl", "nef"}
_UNDECODABLE |= {"orf", "psd", "raf", "rw2", "svg"}
_CONTAINERS = {
    ".zip": "zip",
    ".tar": "tar",
    ".tgz": "compressed tar",
    ".tar.gz": "compressed tar",
    ".tar.bz2": "compressed tar",
    ".tar.xz": "compressed tar",
    ".npz": "npz",
    ".npy": "npy",
    ".h5": "hdf5",
    ".hdf5": "hdf5",
    ".parquet": "parquet",
    ".arrow": "arrow",
}
_DATASETS_CACHE = re.compile(r"(^|/)cache-[0-9a-f]{16}[^/]*\.arrow$")  # from datasets' map/filter


class Role(Enum):
    """What a file is to an image set, judging by its name."""

    IMAGE = auto()
    UNDECODABLE = auto()  # an image of a kind that Pillow cannot read
    CONTAINER = auto()
    OTHER = auto()


def role(name: str) -> Role:
    """Classify a path relative to its set, with `/` between its parts."""
    if is_hidden(name) or _DATASETS_CACHE.search(name):
        return Role.OTHER
    _, dot, suffix = name.lower().rpartition(".")
    if dot and suffix in _IMAGES:
        return Role.IMAGE
    if dot and suffix in _UNDECODABLE:
        return Role.UNDECODABLE
    return Role.CONTAINER if container_format(name) else Role.OTHER


def is_hidden(name: str) -> bool:
    """Tell whether a path is, or is inside, a dotfile or a folder of system or editor metadata."""
    return any(
        part in ("__MACOSX", "__pycache__", "@eaDir")
        or (part.startswith(".") and part not in (".", ".."))
        for part in name.split("/")
    )


def container_format(name: str) -> str | None:
    """Return the container format that a name's extension indicates, or None."""
    return next((kind for end, kind in _CONTAINERS.items() if name.lower().endswith(end)), None)


def sort_key(name: str) -> tuple[str, str]:
    """Return a key that sorts names in the same order on every system.

    Names are normalised because macOS encodes accented letters differently from other systems.
    """
    return unicodedata.normalize("NFC", name), name


def printable(name: str) -> str:
    """Make a name safe to store and display, by replacing any bytes that are not valid UTF-8."""
    return name if name.isascii() else name.encode(errors="replace").decode()


def join(outer: str, inner: str) -> str:
    """Join a container's name and a member's: `set.zip/a.png`, or `set.npz[3]` for a row."""
    if not outer or not inner:
        return printable(outer or inner)
    is_row = inner.startswith("[") and inner.endswith("]")
    return printable(outer + inner if is_row else f"{outer.rstrip('/')}/{inner}")


def namer(label: str) -> Callable[[str], str]:
    """Return a function that gives an image's full name, from its name relative to the set.

    `label` is the set's location as the user gave it, which may be a pattern.
    """
    folder, pattern = split_pattern(label)

    def full_name(name: str) -> str:
        if "://" in name:
            return name
        is_match = pattern and matches_glob(name.partition("[")[0], pattern)
        return join(folder if is_match else label, name)

    return full_name


def split_pattern(location: str) -> tuple[str, str]:
    """Split a location into the folder before the first wildcard and the pattern ("" if none)."""
    parts = location.rstrip("/").split("/")
    first = next((i for i, part in enumerate(parts) if glob.has_magic(part)), len(parts))
    return "".join(f"{part}/" for part in parts[:first]), "/".join(parts[first:])


def matches_glob(name: str, pattern: str) -> bool:
    """Tell whether a file, or one of its parent folders, matches a shell pattern.

    Only `**` matches across a `/`.
    """

    def matches(parts: list[str], wanted: list[str]) -> bool:
        if not wanted or not parts:
            return not wanted
        if wanted[0] == "**":
            return matches(parts, wanted[1:]) or matches(parts[1:], wanted)
        return fnmatchcase(parts[0], wanted[0]) and matches(parts[1:], wanted[1:])

    return matches(name.split("/"), pattern.split("/"))


def is_excluded(name: str, patterns: Sequence[str]) -> bool:
    """Tell whether any pattern matches the file or one of its parent folders, at any depth."""
    return any(_exclude_regex(pattern).match(name) for pattern in patterns)


@lru_cache(256)
def _exclude_regex(pattern: str) -> re.Pattern[str]:
    pattern = pattern.removeprefix("./").rstrip("/")
    spellings = {pattern, glob.escape(pattern)}  # also literally: a name may contain brackets
    templates = ("{}", "*/{}", "{}/*", "*/{}/*")
    return re.compile("|".join(translate(p.format(each)) for p in templates for each in spellings))
