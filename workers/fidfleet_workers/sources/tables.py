"""Parquet and Arrow tables with a column of image files, as Hugging Face datasets store them."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, BinaryIO

from fidfleet_storage.errors import BadInput, WorkerUnusable
from fidfleet_workers.sources import limits
from fidfleet_workers.sources.arrays import choose_column
from fidfleet_workers.sources.container import Contents, Member, ReadOptions, refuse_option


class Table:
    """Its rows are stored in groups. `read_group` gives the cells of one group's column."""

    def __init__(
        self, label: str, column: str, sizes: Sequence[int], read_group: Callable[[int], Any]
    ) -> None:
        self._label, self._column, self._read_group = label, column, read_group
        self._starts = [0, *accumulate(sizes)]
        self._held: tuple[int, Any] = -1, None

    def scan(self) -> Contents:
        limits.check_count(self._label, self._starts[-1])
        members = [Member(f"[{i}]", i, 0) for i in range(self._starts[-1])]
        return Contents(members, 0, ReadOptions(self._column))

    def read(self, members: Sequence[Member]) -> Iterator[bytes]:
        for group, wanted in groupby(members, lambda m: bisect_right(self._starts, m.position) - 1):
            if self._held[0] != group:  # a group may span many shards
                self._held = group, self._read_group(group)
            for member in wanted:
                cell = self._held[1][member.position - self._starts[group]].as_py()
                data = cell["bytes"] if isinstance(cell, dict) else cell
                if data is None:
                    raise BadInput(
                        f"{self._label}{member.name} holds no image bytes, and paths to other "
                        "files are never followed. Save the dataset with its images embedded."
                    )
                yield data


def open_parquet(label: str, file: BinaryIO, options: ReadOptions) -> Table:
    table = _pyarrow(label).parquet.ParquetFile(file, page_checksum_verification=True)
    column = _image_column(label, table.schema_arrow, options)
    groups = [table.metadata.row_group(i) for i in range(table.num_row_groups)]
    for group in groups:
        limits.check_bytes(f"A row group of {label}", group.total_byte_size, limits.MAX_BLOCK_BYTES)
    return Table(
        label,
        column,
        [group.num_rows for group in groups],
        lambda group: table.read_row_group(group, [column], use_threads=False).column(0),
    )


def read_parquet_columns(path: Path, column: str | None) -> list[dict[str, object]]:
    """Each row's texts and lists, and its `column` of any type. Images are not read."""
    pyarrow = _pyarrow(str(path))
    table, types = pyarrow.parquet.ParquetFile(path), pyarrow.types
    kinds = types.is_string, types.is_large_string, types.is_list, types.is_large_list
    wanted = [
        f.name for f in table.schema_arrow if f.name == column or any(k(f.type) for k in kinds)
    ]
    return list(table.read(wanted).to_pylist())


def open_arrow(label: str, file: BinaryIO, options: ReadOptions) -> Table:
    """A local Arrow stream, as `save_to_disk` writes. It is mapped, and not read into memory."""
    pyarrow = _pyarrow(label)
    stream = pyarrow.ipc.open_stream(pyarrow.memory_map(file.name))
    column, groups, before = _image_column(label, stream.schema, options), [], _held(pyarrow)
    for batch in stream:
        groups.append(batch.column(column))
        # Only a compressed stream takes memory of its own.
        limits.check_bytes(label, _held(pyarrow) - before, limits.MAX_BLOCK_BYTES)
    return Table(label, column, [len(group) for group in groups], groups.__getitem__)


def _held(pyarrow: Any) -> int:
    return int(pyarrow.total_allocated_bytes())


def _image_column(label: str, schema: Any, options: ReadOptions) -> str:
    types = _pyarrow(label).types
    candidates = [
        field.name
        for field in schema
        if types.is_binary(field.type)
        or types.is_large_binary(field.type)
        or (types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0)
    ]
    column = choose_column(label, schema.names, candidates, options.column)
    refuse_option(label, "layout", options.layout, "holds image files")
    return column


def _pyarrow(label: str) -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise WorkerUnusable(f"Reading {label} needs pyarrow: pip install pyarrow") from None
    return pyarrow
