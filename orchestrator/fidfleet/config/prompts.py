"""Reads the captions out of a text, JSON, JSONL, CSV, TSV or Parquet file."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from fidfleet.config.spreadsheets import read_sheet
from fidfleet.config.text_files import read_text
from fidfleet_storage.errors import BadInput, unknown
from fidfleet_workers.sources.container import reading
from fidfleet_workers.sources.tables import read_parquet_columns

_USUAL_COLUMNS = [n + s for n in ("prompt", "caption", "text", "sentence") for s in ("", "s")]
_HINT = "Name the one that holds the captions with --prompts-column."

_Rows = list[tuple[str, object]]
"""For each row, its position for error messages, and its caption or a dict of its fields."""


def read_prompts(path: Path, column: str | None) -> list[str]:
    """Read a file's captions in order. Its extension decides the format.

    `column` names the field that holds them. By default, a usual name such as "prompt" is sought.
    """
    match path.suffix.lower():
        case ".json":
            rows = _json_rows(_parse(read_text(path), str(path)), column)
        case ".jsonl" | ".ndjson":
            lines = enumerate(read_text(path).split("\n"), start=1)
            rows = [(f"line {n}", _parse(t, f"{path} line {n}")) for n, t in lines if t.strip()]
        case ".csv" | ".tsv":
            rows = _sheet_rows(path, column)
        case ".parquet":
            with reading(str(path)):
                rows = _numbered(read_parquet_columns(path, column))
        case ".yaml" | ".yml" | ".toml" | ".xml" | ".xlsx" | ".xls" | ".pkl" | ".npy" | ".pt":
            raise BadInput(f"{path} is not read as prompts. Save it as .json, .csv or .txt.")
        case _:
            rows = _numbered(texts := lines_of(path))
            if holds_json(texts):
                raise BadInput(f"{path} holds JSON. Give it a name that ends in .json, or .jsonl.")
    prompts = list(_captions(path, rows, column))
    if not prompts:
        raise BadInput(f"{path} holds no prompts. Put one on each line.")
    return prompts


def lines_of(path: Path) -> list[str]:
    """Read the non-blank lines of a text file, stripped of surrounding whitespace."""
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


def holds_json(lines: Sequence[str]) -> bool:
    """Whether `lines` are really a JSON document, or JSONL captions, and not plain prompts."""
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads("\n".join(lines)), list | dict)
    with suppress(ValueError, RecursionError):
        rows = map(json.loads, lines)
        return bool(lines) and all(isinstance(row, dict) and _matching(row, None) for row in rows)
    return False


def _parse(text: str, place: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(
            f"{place} is not valid JSON ({error}). Correct it. A file with one JSON value on each "
            "line must end in .jsonl, and one with a prompt on each line in .txt."
        ) from error


def _numbered(items: Iterable[object]) -> _Rows:
    return [(f"entry {number}", item) for number, item in enumerate(items, start=1)]


def _json_rows(document: object, column: str | None) -> _Rows:
    if isinstance(document, list):
        return _numbered(document)
    if not isinstance(document, dict):
        return _numbered([document])
    if _matching(document, column):  # a single row, or columns, which pandas writes as dicts
        columns = {n: [*c.values()] if isinstance(c, dict) else c for n, c in document.items()}
        return _numbered([columns])
    if isinstance(document.get("annotations"), list):  # COCO
        return _numbered(document["annotations"])
    if len({type(row) for row in document.values()}) > 1:
        return _numbered([document])  # values of mixed types are one row's fields
    return [(f"entry {name!r}", row) for name, row in document.items()]  # by id, as in MJHQ


def _sheet_rows(path: Path, column: str | None) -> _Rows:
    sheet = read_sheet(path, lambda cells: bool(_matching(cells, column)))
    # If the rows above it are just as wide, the "header" is only a caption such as "text".
    if sheet is None or any(len(row) >= len(sheet.header) for row in sheet.above):
        raise BadInput(
            f"{path} has no column called {column or 'prompt, caption or text'}. It starts with "
            f"{''.join(lines_of(path)[:1])[:200]!r}. {_HINT} If each whole line is a prompt, "
            "give the file a name that ends in .txt."
        )
    rows: _Rows = []
    chosen = _choose_column(path, sheet.header, column)
    for line, cells in sheet.rows:
        if any("\t" in cell and "\n" in cell for cell in cells):
            raise BadInput(
                f"A quotation mark in {path} joins several rows, up to line {line}. Put each cell "
                "that holds one in quotation marks, and double the marks inside it."
            )
        if any(cells[len(sheet.header) :]):
            raise BadInput(
                f"{path} line {line} has more cells than its header. Put a caption that holds "
                f"{sheet.separator!r} in quotation marks."
            )
        caption = dict(zip(sheet.header, cells, strict=False)).get(chosen)
        rows.append((f"line {line}", {chosen: caption}))
    return rows


def _matching(names: Iterable[str], column: str | None) -> list[str]:
    """Return the `names` that match `column`, or without it, the usual names for captions."""
    if column in (names := list(names)):
        return [name for name in names if name == column]
    wanted = [column.lower()] if column else _USUAL_COLUMNS
    return [name for name in names if name.lower() in wanted]


def _choose_column(path: Path, names: Sequence[str], column: str | None) -> str:
    found = _matching(names, column)
    if column and not found:
        raise unknown(f"column of {path}", column, names[:20] or ["(it has none)"])
    if len(found) != 1:
        raise BadInput(f"{path} has the columns {', '.join((found or names)[:20])}. {_HINT}")
    return found[0]


def _captions(path: Path, rows: _Rows, column: str | None) -> Iterator[str]:
    names = list({name: None for _, row in rows if isinstance(row, dict) for name in row})
    chosen = _choose_column(path, names, column) if names or column else None
    for place, row in rows:
        cell = row
        if chosen is not None:
            cell = row.get(chosen) if isinstance(row, dict) else None
        for caption in cell if isinstance(cell, list) and cell else [cell]:
            if not (isinstance(caption, str) and caption.strip()):
                raise BadInput(
                    f"{path} {place} has no text as its {chosen or 'prompt'}. "
                    "Write its caption there, or remove it."
                )
            yield caption.strip()
