"""Prints results on standard output."""

import json
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import zip_longest

from fidfleet_storage.records.result import Result

Rows = Iterable[Sequence[object]]


def print_output(
    as_json: bool, value: object, rows: Rows = (), line: str = "", paragraphs: Iterable[str] = ()
) -> None:
    """Print a command's answer: `value` with --json, and otherwise the other arguments in order.

    Args:
        as_json: Whether --json was given.
        value: The whole answer, for programs.
        rows: A table, which is printed in aligned columns.
        line: Text that is printed as it is, so that a path in it can be copied.
        paragraphs: Text that is wrapped.
    """
    if as_json:
        print_json(value)
        return
    if rows:
        print_rows(rows)
    if line:
        print(line)
    for text in paragraphs:
        print_paragraph(text)


def print_json(value: object) -> None:
    """Print a value as JSON, with any dataclass in it as an object."""
    print(json.dumps(value, default=asdict, indent=2))


def print_rows(rows: Rows) -> None:
    """Print aligned columns. Nothing is wrapped or cut, so that ids and keys can be copied."""
    from rich.cells import cell_len  # Rich's own tables take seconds for a few thousand rows

    table = [[plain(str(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip_longest(*table, fillvalue="")]
    for row in table:
        cells = zip(row, widths, strict=False)
        print("  ".join(cell + " " * (width - cell_len(cell)) for cell, width in cells).rstrip())


def print_paragraph(text: str) -> None:
    """Print text wrapped at 90 columns."""
    print(textwrap.fill(plain(text), 90, break_long_words=False, break_on_hyphens=False))


def plain(text: str) -> str:
    """Replace the control characters in users' text, which a terminal would obey."""
    return "".join(character if character.isprintable() else " " for character in text)


def print_result(result: Result, as_json: bool = False) -> None:
    """Print a score with its provenance and notes."""
    from fidfleet.metrics.registry import format_of

    notes = (f"Note: {note}" for note in result.notes)
    print_output(as_json, result, result.rows(format_of), paragraphs=notes)
