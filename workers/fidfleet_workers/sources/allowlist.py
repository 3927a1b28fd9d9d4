"""Restricts where untrusted input, such as a leaderboard entry, may be read from."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fidfleet_storage.errors import BadInput
from fidfleet_workers.sources.names import split_pattern

HUB = "hf://"


@dataclass(frozen=True)
class AllowedSources:
    """An allowlist of files, folders, S3 prefixes and hf://OWNER, with everything beneath each."""

    locations: tuple[str, ...]

    def allows(self, location: str | Path) -> bool:
        """Tell whether a location is within the allowlist, after resolving every link in its path.

        A URL with a `..` component is never allowed, because some S3 servers read it as the parent
        folder.
        """
        found = _resolved(str(location))
        return ".." not in found.split("/") and found.startswith(self._prefixes)

    def check(self, location: str | Path) -> None:
        """Raise `BadInput` if a location is outside the allowlist."""
        if not self.allows(location):
            raise BadInput(
                f"{location} leads outside the entry's own files, so it is not read. If you trust "
                f"the entry with that place, name it: --allow-source {_resolved(str(location))}"
            )

    @cached_property
    def _prefixes(self) -> tuple[str, ...]:
        return tuple(map(_resolved, self.locations))


def _resolved(location: str) -> str:
    full = location if "://" in location else os.path.realpath(os.path.expanduser(location))
    return full if full.endswith("/") else f"{full}/"


def implicitly_allowed(location: str) -> str | None:
    """Return the place that a user implicitly allows by typing `location`, or None.

    That is the location itself or, for a pattern, the folder before its first wildcard. An
    untrusted upload may be a link or contain one. So a path that goes through a link allows
    nothing, unless the link's target is within the folder that contains the link.
    """
    folder, pattern = split_pattern(location)
    place = (folder or ".") if pattern and not os.path.exists(location) else location
    if "://" not in place:
        path = Path(place).expanduser().absolute()
        for step in filter(os.path.islink, [path, *path.parents]):
            if not AllowedSources((str(step.parent),)).allows(step):
                return None
    return place
