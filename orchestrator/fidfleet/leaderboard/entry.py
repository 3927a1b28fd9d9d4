"""One entry, as its entrant describes it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, Field, with_config

from fidfleet.config.option_sets import ENTRY
from fidfleet.config.specs import FileSpec, ModelSpec
from fidfleet.config.validation import NameOf, is_visible, validating
from fidfleet_storage.errors import BadInput
from fidfleet_storage.formats.documents import from_json
from fidfleet_workers.sources.allowlist import implicitly_allowed


def _one_line(text: str) -> str:
    line = " ".join(text.split())
    if not is_visible(line):
        raise ValueError("it must be visible text, without control characters")
    return line


def _web_address(text: str) -> str:
    if not text.lower().startswith(("https://", "http://")) or len(text.split()) > 1:
        raise ValueError("it must be one address that starts with https:// or http://")
    return text.strip()


Name = Annotated[str, Field(max_length=200), AfterValidator(_one_line)]


@with_config(ConfigDict(extra="forbid", coerce_numbers_to_str=True))
@dataclass(frozen=True)
class About:
    """What a board shows about an entry, beside its score."""

    name: Name
    team: Name | None = None
    link: Annotated[str, Field(max_length=2000), AfterValidator(_web_address)] | None = None
    notes: Annotated[str, Field(max_length=2000)] | None = None


@dataclass(frozen=True)
class Entry:
    """An entry's description, and its images or its model. The board's rules decide the rest."""

    about: About
    source: FileSpec | ModelSpec

    def locations(self) -> list[str]:
        """List the files, folders and URLs that the entry names."""
        if isinstance(self.source, FileSpec):
            return [self.source.source]
        return list(filter(None, [self.source.checkpoint, *self.source.assets.values()]))

    def implicit_sources(self) -> tuple[str, ...]:
        """List the locations that need no --allow-source when the operator typed them in."""
        return tuple(filter(None, map(implicitly_allowed, self.locations())))


ENTRY_KEYS = (*(each.name for each in fields(About)), *ENTRY.options)


def parse_entry(values: Mapping[str, Any], name_of: NameOf) -> Entry:
    """Parse a manifest's row, or a command's options.

    `name_of` turns a key of `values` into its name in an error message.
    """
    with validating(name_of):
        about = from_json(About, {k: v for k, v in values.items() if k not in ENTRY.options})
    if not isinstance(values.get("samples", ""), str):
        raise BadInput(f"{name_of('samples')}: it must be one path or URL.")
    return Entry(about, ENTRY.parse(values, name_of))
