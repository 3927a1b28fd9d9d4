"""Parquet and Arrow tables with a column of image files, as Hugging Face datasets store them."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

from fidfleet_storage.errors import BadInput, WorkerUnusable
from fidfleet_workers.sources import limits
from fidfleet_workers.sources.arrays import choose_column
from fidfleet_workers.sources.container import Contents, Member, ReadOptions, refuse_option


class Table:
    """A container whose images are one column of a table. A member's `position` is its row."""

    def __init__(
        self, label: str, column: str, sizes: Sequence[int], read_group: Callable[[int], Any]
    ) -> None:
        """Describe a table that is stored in groups of rows.

        Args:
            label: The file's full name, for error messages.
            column: The name of the column of images.
            sizes: The number of rows in each group.
            read_group: Returns the cells of that column for the group with the given index.
        """
        self._label, self._column = label, column
        self._starts = [0, *accumulate(sizes)]
        self._read_group = lru_cache(1)(read_group)  # cached, as a group may span many shards

    def scan(self) -> Contents:
        """List the rows, without reading them."""
        limits.check_count(self._label, self._starts[-1])
        members = [Member(f"[{i}]", i, 0) for i in range(self._starts[-1])]
        return Contents(members, 0, ReadOptions(self._column))

    def read(self, members: Sequence[Member]) -> Iterator[bytes]:
        """Yield the image file embedded in each member's row."""
        for member in members:
            group = bisect_right(self._starts, member.position) - 1
            cell = self._read_group(group)[member.position - self._starts[group]].as_py()
            data = cell["bytes"] if isinstance(cell, dict) else cell
            if data is None:
                raise BadInput(
                    f"{self._label}{member.name} holds no image bytes, and paths to other "
                    "files are never followed. Save the dataset with its images embedded."
                )
            yield data


def open_parquet(label: str, file: BinaryIO, options: ReadOptions) -> Table:
    """Open the image column of a Parquet file, to be read one row group at a time."""
    table = _pyarrow(label).parquet.ParquetFile(file, page_checksum_verification=True)
    column = _image_column(label, table.schema_arrow, options)
    groups = [table.metadata.row_group(i) for i in range(table.num_row_groups)]
    for group in groups:
        limits.check_bytes(f"A row group of {label}", group.total_byte_size, limits.MAX_BLOCK_BYTES)

    def read_group(index: int) -> Any:
        return table.read_row_group(index, [column], use_threads=False).column(0)

    return Table(label, column, [group.num_rows for group in groups], read_group)


def read_parquet_columns(path: Path, column: str | None) -> list[dict[str, object]]:
    """Read a Parquet file's string and list columns, as one dict for each row.

    `column` names one more column to read, whatever its type. Other columns, such as images, are
    skipped.
    """
    pyarrow = _pyarrow(str(path))
    table, types = pyarrow.parquet.ParquetFile(path), pyarrow.types
    kinds = types.is_string, types.is_large_string, types.is_list, types.is_large_list
    wanted = [
        f.name for f in table.schema_arrow if f.name == column or any(k(f.type) for k in kinds)
    ]
    return list(table.read(wanted).to_pylist())


def open_arrow(label: str, file: BinaryIO, options: ReadOptions) -> Table:
    """Open the image column of a local Arrow stream, as written by `save_to_disk`.

    The file is memory-mapped. Only a compressed stream allocates memory, up to a limit.
    """
    pyarrow = _pyarrow(label)
    stream = pyarrow.ipc.open_stream(pyarrow.memory_map(file.name))
    column, groups = _image_column(label, stream.schema, options), []
    before = pyarrow.total_allocated_bytes()
    for batch in stream:
        groups.append(batch.column(column))
        limits.check_bytes(label, pyarrow.total_allocated_bytes() - before, limits.MAX_BLOCK_BYTES)
    return Table(label, column, [len(group) for group in groups], groups.__getitem__)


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
