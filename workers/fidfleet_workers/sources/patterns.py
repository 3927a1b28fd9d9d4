"""Matches file names against glob patterns, both in a set's location and in --exclude."""

import glob
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase, translate
from functools import lru_cache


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
