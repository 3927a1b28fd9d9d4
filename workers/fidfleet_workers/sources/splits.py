"""Recognises a dataset's splits by file name, so that they are not merged by accident."""

import re
from collections.abc import Collection, Iterable

from fidfleet_storage.errors import BadInput

_WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_WORDS |= dict.fromkeys(("val", "valid", "validation", "dev"), "validation")
_WORD = re.compile(rf"(?<![a-z])(?:{'|'.join(_WORDS)})(?![a-z])")
# Hugging Face's SPLIT-00000-of-00004. A split can have any name; each configuration has a folder.
_NUMBERED_TABLE = re.compile(r"(.+)-\d{5}-of-\d{5}(?:-\w+)?\.(?:parquet|arrow)")


def check_one_split(location: str, containers: Collection[str]) -> None:
    """Refuse a folder whose archives, arrays or tables belong to more than one split.

    `containers` holds their paths relative to the folder `location`.
    """
    splits = {}  # maps each split's name to a glob pattern that selects it
    for name in sorted(containers, reverse=True):
        if table := _NUMBERED_TABLE.fullmatch(name):
            splits[table[1].removesuffix("/data").removeprefix("data/")] = f"{table[1]}-*"
        elif words := list(_WORD.finditer(name.lower())):
            split = " ".join(dict.fromkeys(_WORDS[word[0]] for word in words))
            splits[split] = f"{name[: words[-1].end()]}*"
    if len(splits) > 1:
        root = location.rstrip("/")
        everything = "*" if all("/" not in name for name in containers) else "**"
        raise BadInput(
            f"{location} holds several splits: {', '.join(sorted(splits))}. Take one with a "
            f"pattern, such as '{root}/{splits.get('train') or splits[min(splits)]}', "
            f"or all of them with '{root}/{everything}'."
        )


def split_folders(images: Iterable[str]) -> list[str]:
    """List the top-level folders of the `images` paths that are named like splits.

    The list is empty unless there are at least two, such as `train` and `test`.
    """
    folders = sorted(filter(_WORD.fullmatch, {name.partition("/")[0].lower() for name in images}))
    return folders if len(folders) > 1 else []
