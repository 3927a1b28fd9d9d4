"""Keeps a set's features on this machine, so that a second pass needs no store."""

import tempfile
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

_IN_MEMORY_BYTES = 64 << 20


class RowSpool:
    """Blocks of rows: in memory while they are few, and then in a nameless file in `folder`.

    Attributes:
        count: The number of rows that it holds. It is 0 from when the disk has refused any.
    """

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, dir=str(folder))  # noqa: SIM115
        self._shapes: list[tuple[int, ...]] = []
        self.count = 0
        weakref.finalize(self, self._file.close)

    def add(self, rows: np.ndarray) -> None:
        """Append a block of float32 rows. Add them all before reading any."""
        if self._file.closed:
            return
        try:
            self._file.write(rows.data)
            self._file.flush()
        except OSError:  # the store still has them
            self.count = 0
            with suppress(OSError):
                self._file.close()
        else:
            self._shapes.append(rows.shape)
            self.count += len(rows)

    def blocks(self) -> Iterator[np.ndarray]:
        """Yield the blocks as they were added."""
        position = 0
        for shape in self._shapes:
            rows = np.empty(shape, np.float32)
            self._file.seek(position)
            position += self._file.readinto(rows.data.cast("B"))
            yield rows
