"""The places that an outsider's input may be read from."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fidfleet_storage.errors import BadInput
from fidfleet_workers.sources.patterns import split_pattern

HUB = "hf://"


@dataclass(frozen=True)
class AllowedSources:
    """Files, folders, S3 prefixes and hf://OWNER, each with everything beneath it."""

    locations: tuple[str, ...]

    def allows(self, location: str | Path) -> bool:
        """A path is judged by where it leads, once every link in it has been followed."""
        found = _resolved(str(location))
        # Some S3 servers read `..` in a key as a folder would.
        return ".." not in found.split("/") and found.startswith(self._prefixes)

    def check(self, location: str | Path) -> None:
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


def place_named_by(location: str) -> str | None:
    """The place that typing `location` vouches for. For a pattern, that is the folder it is in.

    An outsider's upload may itself be a link, or hold one. So a path that goes through a link
    vouches for nothing, unless that link stays within the folder that it is in.
    """
    folder, pattern = split_pattern(location)
    place = (folder or ".") if pattern and not os.path.exists(location) else location
    if "://" not in place:
        path = Path(place).expanduser().absolute()
        for step in filter(os.path.islink, [path, *path.parents]):
            if not AllowedSources((str(step.parent),)).allows(step):
                return None
    return place
