"""Many entries from one CSV or TOML file."""

import csv
import io
import logging
import os
import re
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from fidfleet.leaderboard.entries import Entry
from fidfleet.validation import read_text, read_toml, typed_value, validating
from fidfleet_storage.documents import from_json
from fidfleet_storage.errors import BadInput, unknown

log = logging.getLogger(__name__)

MAX_ENTRIES = 10_000
_ALL = tuple(Entry.__annotations__)
_GROUPS = ("options.", "assets.")
# Ignoring a misspelling of one of these would change a score.
_SCORED = ("checkpoint", "options", "assets", "value_range", "column", "layout")
_COLUMNS = tuple(name for name in _ALL if f"{name}." not in _GROUPS)


def read_manifest(path: Path) -> tuple[list[Entry], dict[str, BadInput]]:
    """The entries, and by their place in the file, those that are malformed."""
    rows = list(_toml_rows(path) if path.suffix.lower() == ".toml" else _csv_rows(path))
    if not 0 < len(rows) <= MAX_ENTRIES:
        raise BadInput(f"{path} has {len(rows):,} entries. It needs from 1 to {MAX_ENTRIES:,}.")
    entries, malformed = [], {}
    for place, row in rows:
        try:
            with validating(lambda field: f"{field or 'The entry'} in {place}"):  # noqa: B023
                entries.append(from_json(Entry, _beside(path, row)))
        except BadInput as error:
            malformed[place] = error
    return entries, malformed


def _beside(manifest: Path, row: dict[str, Any]) -> dict[str, Any]:
    """Paths are relative to the manifest."""

    def located(value: object, may_be_a_hub_name: bool = False) -> object:
        if not isinstance(value, str) or "://" in value:
            return value
        path = manifest.parent / os.path.expanduser(value)
        return value if may_be_a_hub_name and not path.exists() else str(path)

    found: dict[str, object] = {
        name: located(row[name], name == "checkpoint" and row.get("generator") == "diffusers")
        for name in ("samples", "checkpoint")
        if name in row
    }
    if isinstance(row.get("assets"), dict):
        found["assets"] = {name: located(value) for name, value in row["assets"].items()}
    return row | found


def _toml_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    tables = read_toml(path)
    rows = tables.pop("entry", None)
    if tables or not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise BadInput(f"{path} must hold only [[entry]] tables, one for each entry.")
    return ((f"{path} entry {number}", row) for number, row in enumerate(rows, start=1))


def _csv_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The header is the first row with a `name` cell, whichever separator the spreadsheet used."""
    text = read_text(path)
    for separator in ",;\t|":
        reader = csv.reader(
            io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=False
        )
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise BadInput(f"{path} line {reader.line_num} is not valid CSV: {error}.") from error
        for index, (_, cells) in enumerate(rows):
            if len(cells) > 1 and "name" in (cell.lower() for cell in cells):
                return _under_header(path, cells, rows[index + 1 :])
    raise BadInput(f"{path} has no header row. Start it with one such as: name,samples,team")


def _under_header(
    path: Path, header: list[str], rows: list[tuple[int, list[str]]]
) -> Iterator[tuple[str, dict[str, Any]]]:
    parts = (cell.partition(".") for cell in header)  # a key is the generator's own spelling
    columns = [re.sub("[ -]", "_", group.lower()) + dot + key for group, dot, key in parts]
    absent = [name for name in _SCORED if name not in columns]
    foreign = [c for c in columns if c and c not in _COLUMNS and not c.startswith(_GROUPS)]
    for column in filter(None, columns):
        if columns.count(column) > 1:
            raise BadInput(f"{path} has two columns called {column}. Remove one.")
        if column in foreign and get_close_matches(column.partition(".")[0], absent, cutoff=0.8):
            raise unknown(f"column in {path}", column, [*_COLUMNS, *(f"{g}KEY" for g in _GROUPS)])
    if foreign:
        log.warning("Ignoring these columns of %s: %s", path, ", ".join(foreign))
    for line, cells in rows:
        if not any(cells) or cells == header:
            continue
        row: dict[str, Any] = {}
        for index, cell in enumerate(cells):
            column = (index < len(columns) and columns[index]) or "a cell with no heading"
            group, dot, key = column.partition(".")
            if column in foreign:
                continue
            if cell and dot:
                row.setdefault(group, {})[key] = typed_value(cell) if group == "options" else cell
            elif cell:
                row[column] = cell
        yield f"{path} line {line}", row
