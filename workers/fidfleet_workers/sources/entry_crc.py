"""Checks the CRC of an npz's array without reading the file a second time."""

import threading
import zipfile
from typing import BinaryIO

from fidfleet_workers.sources.fast_decode import crc32

_PIECE_BYTES = 4 << 20


class EntryCrc:
    """The running CRC of an uncompressed zip entry, shared by all who read it.

    Any read that goes on from the checked part extends it, and `verify` reads whatever is left.
    """

    def __init__(self) -> None:
        self._entry: zipfile.ZipInfo | None = None
        self._position = self._end = self._value = 0
        self._lock = threading.Lock()

    @property
    def is_expected(self) -> bool:
        """Whether there is an entry to check."""
        return self._entry is not None

    def expect(self, entry: zipfile.ZipInfo, start: int) -> None:
        """Name the entry, whose data begins at the offset `start`, unless that has been done."""
        if self._entry is None:
            self._entry, self._position, self._end = entry, start, start + entry.file_size

    def add(self, offset: int, data: bytes | memoryview) -> None:
        """Take bytes that have been read from an offset in the file."""
        with self._lock:
            if offset == self._position:
                self._value, self._position = crc32(data, self._value), offset + len(data)

    def read_up_to(self, file: BinaryIO, offset: int) -> None:
        """Extend the checked part to an offset, or to the end of the file."""
        while (start := self._position) < offset:
            file.seek(start)
            if not (piece := file.read(min(_PIECE_BYTES, offset - start))):
                break
            self.add(start, piece)

    def verify(self, file: BinaryIO) -> None:
        """Raise `zipfile.BadZipFile` unless the entry has the CRC that its archive records."""
        self.read_up_to(file, self._end)
        if self._entry and self._value != self._entry.CRC:
            raise zipfile.BadZipFile(f"{self._entry.filename} does not match its CRC")
