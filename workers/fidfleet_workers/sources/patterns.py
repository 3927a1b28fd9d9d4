"""Patterns of file names: those that choose a set's files, and those of --exclude."""

import glob
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase, translate
from functools import lru_cache


def split_pattern(location: str) -> tuple[str, str]:
    """The folder before the first wildcard, and the pattern within it ("" if there is none)."""
    parts = location.rstrip("/").split("/")
    first = next((i for i, part in enumerate(parts) if glob.has_magic(part)), len(parts))
    return "".join(f"{part}/" for part in parts[:first]), "/".join(parts[first:])


def is_chosen(name: str, pattern: str) -> bool:
    """Whether a file, or a folder above it, matches as in a shell. Only `**` crosses a `/`."""

    def matches(parts: list[str], wanted: list[str]) -> bool:
        if not wanted or not parts:
            return not wanted
        if wanted[0] == "**":
            return matches(parts, wanted[1:]) or matches(parts[1:], wanted)
        return fnmatchcase(parts[0], wanted[0]) and matches(parts[1:], wanted[1:])

    return matches(name.split("/"), pattern.split("/"))


def is_excluded(name: str, patterns: Sequence[str]) -> bool:
    """Whether a pattern matches the file or a folder above it, at any depth of the set."""
    return any(_exclusion(pattern).match(name) for pattern in patterns)


@lru_cache(256)
def _exclusion(pattern: str) -> re.Pattern[str]:
    pattern = pattern.removeprefix("./").rstrip("/")
    spellings = {pattern, glob.escape(pattern)}  # a file's own name may hold brackets
    places = ("{}", "*/{}", "{}/*", "*/{}/*")
    return re.compile("|".join(translate(p.format(each)) for p in places for each in spellings))
