"""Results on standard output."""

import json
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import asdict

from fidfleet_storage.records.result import Result


def print_json(value: object) -> None:
    print(json.dumps(value, default=asdict, indent=2))


def print_rows(rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns."""
    cells = [[plain(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(c.ljust(width) for c, width in zip(row, widths, strict=True)).rstrip())


def print_paragraph(text: str) -> None:
    print(textwrap.fill(plain(text), 90, break_long_words=False, break_on_hyphens=False))


def plain(text: str) -> str:
    """Users' text, without anything that a terminal would obey."""
    return "".join(character if character.isprintable() else " " for character in text)


def print_result(result: Result, as_json: bool = False) -> None:
    if as_json:
        print_json(result)
        return
    print_rows(result.rows())
    for note in result.notes:
        print_paragraph(f"Note: {note}")
