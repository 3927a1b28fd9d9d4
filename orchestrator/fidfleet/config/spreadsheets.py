"""Reads CSV and TSV files as spreadsheets and scripts save them, with any usual separator."""

import csv
import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fidfleet.config.text_files import read_text
from fidfleet_storage.errors import BadInput

_TITLE_ROWS = 20  # how many lines to search for the header


@dataclass(frozen=True)
class Sheet:
    """A parsed table.

    Attributes:
        separator: The character between cells.
        above: The non-empty cells of any title rows above the header.
        header: The column names.
        rows: The line number and cells of each non-empty row.
    """

    separator: str
    above: list[list[str]]
    header: list[str]
    rows: list[tuple[int, list[str]]]


def read_sheet(path: Path, is_header: Callable[[list[str]], bool]) -> Sheet | None:
    """Read the table under the first row that `is_header` accepts. None if there is none.

    The separator is detected by trying each usual one on that row.
    """
    text = read_text(path)
    top = text.split("\n", _TITLE_ROWS)[:_TITLE_ROWS]
    separators = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    for number, line in enumerate(top):
        for separator in separators:
            cells = _rows(path, line, separator, 0, strict=False)
            if cells and is_header(header := cells[0][1]):
                body = text.split("\n", number + 1)[number + 1 :]
                rows = _rows(path, "".join(body), separator, number + 1, strict=True)
                titles = _rows(path, "\n".join(top[:number]), separator, 0, strict=False)
                above = [list(filter(None, cells)) for _, cells in titles]
                return Sheet(separator, above, header, [row for row in rows if row[1] != header])
    return None


def _rows(
    path: Path, text: str, separator: str, lines_before: int, strict: bool
) -> list[tuple[int, list[str]]]:
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict
    )
    try:
        rows = [(lines_before + reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise BadInput(
            f"{path} line {lines_before + reader.line_num} is not valid CSV: {error}. Put a cell "
            "that holds a quotation mark in quotation marks, and double the marks inside it."
        ) from error
    return [(line, cells) for line, cells in rows if any(cells)]
