"""What a file's name says about it."""

import re
import unicodedata
from enum import Enum, auto

from fidfleet_workers.sources.patterns import is_chosen, split_pattern

_IMAGES = {"apng", "avif", "bmp", "gif", "jfif", "jp2", "jpe", "jpeg", "jpg", "pbm", "pgm", "png"}
_IMAGES |= {"pnm", "ppm", "tga", "tif", "tiff", "webp"}
_UNDECODABLE = {"arw", "cr2", "cr3", "dcm", "dng", "exr", "hdr", "heic", "heif", "jxl", "nef"}
_UNDECODABLE |= {"orf", "psd", "raf", "rw2", "svg"}
_CONTAINERS = {
    ".zip": "zip",
    ".tar": "tar",
    ".tgz": "packed tar",
    ".tar.gz": "packed tar",
    ".tar.bz2": "packed tar",
    ".tar.xz": "packed tar",
    ".npz": "npz",
    ".npy": "npy",
    ".h5": "hdf5",
    ".hdf5": "hdf5",
    ".parquet": "parquet",
    ".arrow": "arrow",
}
_DATASETS_CACHE = re.compile(r"(^|/)cache-[0-9a-f]{16}[^/]*\.arrow$")  # left by a map or a filter


class Role(Enum):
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
    """Whether it is, or is inside, something that a system or an editor left behind."""
    return any(
        part in ("__MACOSX", "__pycache__", "@eaDir")
        or (part.startswith(".") and part not in (".", ".."))
        for part in name.split("/")
    )


def container_format(name: str) -> str | None:
    return next((kind for end, kind in _CONTAINERS.items() if name.lower().endswith(end)), None)


def sort_key(name: str) -> tuple[str, str]:
    """One order on every system: macOS spells accents differently from the others."""
    return unicodedata.normalize("NFC", name), name


def printable(name: str) -> str:
    """A name that can be stored and shown, even if the disk's bytes are not UTF-8."""
    return name.encode(errors="replace").decode()


def join(outer: str, inner: str) -> str:
    """The full name of a member: `set.zip/a.png`, or `set.npz[3]` for a row."""
    if not outer or not inner:
        return printable(outer or inner)
    is_row = inner.startswith("[") and inner.endswith("]")
    return printable(outer + inner if is_row else f"{outer.rstrip('/')}/{inner}")


def in_set(label: str, name: str) -> str:
    """The full name of an image of the set that was given as `label`, which may be a pattern."""
    folder, pattern = split_pattern(label)
    if "://" in name:
        return name
    return join(folder if pattern and is_chosen(name.partition("[")[0], pattern) else label, name)
