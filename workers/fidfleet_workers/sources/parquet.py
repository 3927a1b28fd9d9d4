"""Parquet tables with a column of image files, as Hugging Face datasets store them."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import Any, BinaryIO

from fidfleet_storage.errors import BadInput, Unfit
from fidfleet_workers.sources import limits
from fidfleet_workers.sources.arrays import choose_column
from fidfleet_workers.sources.container import Contents, Member, ReadOptions


class Parquet:
    def __init__(self, label: str, file: BinaryIO, options: ReadOptions) -> None:
        try:
            import pyarrow as pa
            import pyarrow.parquet as pq
        except ImportError:
            raise Unfit(f"Reading {label} needs pyarrow: pip install pyarrow") from None
        self._label = label
        self._held: tuple[int, Any] = -1, None
        self._table = pq.ParquetFile(file, page_checksum_verification=True)
        candidates = [
            field.name
            for field in self._table.schema_arrow
            if field.type in (pa.binary(), pa.large_binary())
            or (pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0)
        ]
        self._column = choose_column(label, candidates, options.column)
        groups = [self._table.metadata.row_group(i) for i in range(self._table.num_row_groups)]
        for group in groups:
            size = group.total_byte_size
            limits.check_bytes(f"A row group of {label}", size, limits.MAX_BLOCK_BYTES)
        self._starts = [0, *accumulate(group.num_rows for group in groups)]

    def scan(self) -> Contents:
        limits.check_count(self._label, self._starts[-1])
        members = [Member(f"[{i}]", i, 0) for i in range(self._starts[-1])]
        return Contents(members, 0, ReadOptions(self._column))

    def read(self, members: Sequence[Member]) -> Iterator[bytes]:
        for group, wanted in groupby(members, lambda m: bisect_right(self._starts, m.position) - 1):
            if self._held[0] != group:  # a group may span many shards
                table = self._table.read_row_group(group, [self._column], use_threads=False)
                self._held = group, table.column(0)
            for member in wanted:
                cell = self._held[1][member.position - self._starts[group]].as_py()
                data = cell["bytes"] if isinstance(cell, dict) else cell
                if data is None:
                    raise BadInput(
                        f"{self._label}{member.name} holds no image bytes, and paths to other "
                        "files are never followed. Save the dataset with its images embedded."
                    )
                yield data
