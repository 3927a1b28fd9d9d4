"""Reads a manifest, which is a CSV or TOML file that lists many entries."""

import logging
import os
import re
from collections.abc import Iterator
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

from fidfleet.config.option_sets import ENTRY
from fidfleet.config.spreadsheets import read_sheet
from fidfleet.config.text_files import read_toml
from fidfleet.config.validation import typed_value
from fidfleet.leaderboard.entry import ENTRY_KEYS, Entry, parse_entry
from fidfleet.plan.generated import is_hub_name
from fidfleet_storage.errors import BadInput, unknown

log = logging.getLogger(__name__)

MAX_ENTRIES = 10_000
_GROUPS = ("options.", "assets.")
_COLUMNS = tuple(name for name in ENTRY_KEYS if f"{name}." not in _GROUPS)
# A misspelling of one of these must be refused, because ignoring it would change a score.
_AFFECT_SCORE = tuple(ENTRY.without("samples", "generator", "mixed_sizes").options)
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+([eE][-+]?\d+)?")
_WITH_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}([.,' \u00a0\u202f\u2019]\d{3})+([.,]\d+)?")


def read_manifest(path: Path) -> tuple[list[Entry], dict[str, BadInput]]:
    """Return the valid entries, and the error of each malformed one by its place in the file."""
    rows = list(_toml_rows(path) if path.suffix.lower() == ".toml" else _csv_rows(path))
    if not 0 < len(rows) <= MAX_ENTRIES:
        raise BadInput(f"{path} has {len(rows):,} entries. It needs from 1 to {MAX_ENTRIES:,}.")
    entries, malformed = [], {}
    for place, row in rows:
        try:
            if isinstance(row, BadInput):
                raise row
            entries.append(parse_entry(_resolve_paths(path, row), partial(_key_in, place)))
        except BadInput as error:
            malformed[place] = error
    return entries, malformed


def _key_in(place: str, key: str) -> str:
    return f"{key or 'The entry'} in {place}"


def _resolve_paths(manifest: Path, row: dict[str, Any]) -> dict[str, Any]:
    """Resolve a row's relative paths against the manifest's folder."""

    def resolve(value: object, may_be_a_hub_name: bool = False) -> object:
        if not isinstance(value, str) or "://" in value:
            return value
        path = manifest.parent / os.path.expanduser(value)
        is_on_hub = may_be_a_hub_name and is_hub_name(value) and not path.exists()
        return value if is_on_hub else str(path)

    is_diffusers = row.get("generator") == "diffusers"
    found: dict[str, object] = {
        name: resolve(row[name], name == "checkpoint" and is_diffusers)
        for name in ("samples", "checkpoint")
        if name in row
    }
    if isinstance(row.get("assets"), dict):
        found["assets"] = {name: resolve(v, is_diffusers) for name, v in row["assets"].items()}
    return row | found


def _toml_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    tables = read_toml(path)
    rows = tables.pop("entry", None)
    if tables or not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise BadInput(f"{path} must hold only [[entry]] tables, one for each entry.")
    return ((f"{path} entry {number}", row) for number, row in enumerate(rows, start=1))


def _csv_rows(path: Path) -> Iterator[tuple[str, dict[str, Any] | BadInput]]:
    """Yield each row's place, and its values or error. The header is the first row with `name`."""
    sheet = read_sheet(path, lambda cells: len(cells) > 1 and "name" in map(str.lower, cells))
    if sheet is None:
        raise BadInput(f"{path} has no header row. Start it with one such as: name,samples,team")
    columns, ignored = _columns(path, sheet.header)
    for line, cells in sheet.rows:
        try:
            row: dict[str, Any] | BadInput = _row(cells, columns, ignored, sheet.separator)
        except ValueError as error:
            row = BadInput(f"{error} in {path} line {line}. Write it as 7.5 or 1000.")
        yield f"{path} line {line}", row


def _columns(path: Path, header: list[str]) -> tuple[list[str], list[str]]:
    """Return the normalised column names, and those of them that are unknown and so ignored."""
    parts = (cell.partition(".") for cell in header)  # keys after the dot keep their spelling
    columns = [re.sub("[ -]", "_", group.lower()) + dot + key for group, dot, key in parts]
    absent = [name for name in _AFFECT_SCORE if name not in columns]
    ignored = [c for c in columns if c and c not in _COLUMNS and not c.startswith(_GROUPS)]
    for column in filter(None, columns):
        if columns.count(column) > 1:
            raise BadInput(f"{path} has two columns called {column}. Remove one.")
        if column in ignored and get_close_matches(column.partition(".")[0], absent, cutoff=0.8):
            raise unknown(f"column in {path}", column, [*_COLUMNS, *(f"{g}KEY" for g in _GROUPS)])
    if ignored:
        log.warning("Ignoring these columns of %s: %s", path, ", ".join(ignored))
    return columns, ignored


def _row(
    cells: list[str], columns: list[str], ignored: list[str], separator: str
) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for index, cell in enumerate(cells):
        column = (index < len(columns) and columns[index]) or "a cell with no heading"
        group, dot, key = column.partition(".")
        if column in ignored or not cell:
            continue
        if dot:
            value = _option(column, cell, separator) if group == "options" else cell
            row.setdefault(group, {})[key] = value
        else:
            row[column] = cell
    return row


def _option(column: str, cell: str, separator: str) -> Any:
    """Parse the cell of a generator option, and refuse a number that is ambiguous.

    A spreadsheet that separates with semicolons writes 7,5 for 7.5, and 1.000 for 1000.
    """
    if _DECIMAL_COMMA.fullmatch(cell) and separator == ";" and not _WITH_THOUSANDS.fullmatch(cell):
        return float(cell.replace(",", "."))
    is_plain = separator == "," and re.fullmatch(r"-?\d+\.\d+", cell)
    if (_DECIMAL_COMMA.fullmatch(cell) or _WITH_THOUSANDS.fullmatch(cell)) and not is_plain:
        raise ValueError(f"The number {cell!r} could be read in two ways, as {column}")
    return typed_value(cell)
