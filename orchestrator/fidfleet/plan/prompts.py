"""Reads the captions out of a text, JSON, JSONL, CSV, TSV or Parquet file."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from fidfleet.spreadsheets import read_sheet
from fidfleet.validation import read_text
from fidfleet_storage.errors import BadInput, unknown
from fidfleet_workers.sources.container import reading
from fidfleet_workers.sources.tables import read_parquet_columns

_USUAL_COLUMNS = [n + s for n in ("prompt", "caption", "text", "sentence") for s in ("", "s")]
_CHOOSE = "Name the one that holds the captions with --prompts-column."

_Rows = list[tuple[str, object]]
"""Each row's place in the file, and its caption or its fields by name."""


def read_prompts(path: Path, column: str | None) -> list[str]:
    """In the file's order. The ending of its name says how it is read."""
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
        case _:
            rows = _numbered(lines_of(path))
            if is_json_document(lines_of(path)):
                raise BadInput(f"{path} holds JSON. Give it a name that ends in .json.")
    prompts = list(_captions(path, rows, column))
    if not prompts:
        raise BadInput(f"{path} holds no prompts. Put one on each line.")
    return prompts


def lines_of(path: Path) -> list[str]:
    """Blank lines and outer spaces are dropped."""
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


def is_json_document(lines: Sequence[str]) -> bool:
    """Whether these are the lines of one JSON list or object, and so are no prompts."""
    try:
        return isinstance(json.loads("\n".join(lines)), list | dict)
    except (ValueError, RecursionError):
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
    if not isinstance(document, dict) or _matching(document, column):
        return _numbered([document])  # a single row, or one list for each column
    if isinstance(document.get("annotations"), list):  # COCO
        return _numbered(document["annotations"])
    return [(f"entry {name!r}", row) for name, row in document.items()]  # by id, as in MJHQ


def _sheet_rows(path: Path, column: str | None) -> _Rows:
    sheet = read_sheet(path, lambda cells: bool(_matching(cells, column)))
    if sheet is None:
        raise BadInput(
            f"{path} has no column called {column or 'prompt, caption or text'}. It starts with "
            f"{''.join(lines_of(path)[:1])[:200]!r}. {_CHOOSE} If each whole line is a prompt, "
            "give the file a name that ends in .txt."
        )
    rows: _Rows = []
    chosen = _choose(path, sheet.header, column)
    for line, cells in sheet.rows:
        if any(cells[len(sheet.header) :]):
            raise BadInput(
                f"{path} line {line} has more cells than its header. Put a caption that holds "
                f"{sheet.separator!r} in quotation marks."
            )
        rows.append(
            (f"line {line}", {chosen: dict(zip(sheet.header, cells, strict=False)).get(chosen)})
        )
    return rows


def _matching(names: Iterable[str], column: str | None) -> list[str]:
    if column in (names := list(names)):
        return [name for name in names if name == column]
    wanted = [column.lower()] if column else _USUAL_COLUMNS
    return [name for name in names if name.lower() in wanted]


def _choose(path: Path, names: Sequence[str], column: str | None) -> str:
    found = _matching(names, column)
    if column and not found:
        raise unknown(f"column of {path}", column, names[:20] or ["(it has none)"])
    if len(found) != 1:
        raise BadInput(f"{path} has the columns {', '.join((found or names)[:20])}. {_CHOOSE}")
    return found[0]


def _captions(path: Path, rows: _Rows, column: str | None) -> Iterator[str]:
    names = list({name: None for _, row in rows if isinstance(row, dict) for name in row})
    chosen = _choose(path, names, column) if names or column else None
    for place, row in rows:
        cell = row if chosen is None else row.get(chosen) if isinstance(row, dict) else None
        for caption in cell if isinstance(cell, list) and cell else [cell]:
            if not (isinstance(caption, str) and caption.strip()):
                raise BadInput(
                    f"{path} {place} has no text as its {chosen or 'prompt'}. "
                    "Write its caption there, or remove it."
                )
            yield caption.strip()
