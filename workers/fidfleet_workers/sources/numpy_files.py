"""Reads npy and npz files in slices, without unpickling anything."""

import math
import struct
import zipfile
from dataclasses import dataclass
from typing import IO, Any, BinaryIO, Literal

import numpy as np

from fidfleet_storage.errors import BadInput
from fidfleet_workers.sources.arrays import choose_array
from fidfleet_workers.sources.entry_crc import EntryCrc

_LOCAL_HEADER = struct.Struct("<26xHH")  # a zip entry's name length and extra field length


@dataclass(frozen=True)
class NpyHeader:
    """The header of an npy file, which describes its array."""

    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]


def read_header(file: IO[bytes]) -> NpyHeader:
    """Read the npy header at the file's current position, and stop at the start of the data."""
    if np.lib.format.read_magic(file) == (1, 0):
        return NpyHeader(*np.lib.format.read_array_header_1_0(file))
    return NpyHeader(*np.lib.format.read_array_header_2_0(file))


class NpyRows:
    """Reads slices of the npy array whose header starts at the file's current position."""

    def __init__(self, label: str, file: BinaryIO, crc: EntryCrc | None = None) -> None:
        header = read_header(file)
        if header.dtype.hasobject:
            raise BadInput(
                f"{label} holds pickled Python objects, which are never loaded. "
                "Stack the images into one uint8 array or save them as PNG files; "
                "save statistics as mu and sigma in an npz."
            )
        self.shape, self.dtype = header.shape, header.dtype
        self._order: Literal["C", "F"] = "F" if header.fortran_order else "C"
        self._file, self._start, self._crc = file, file.tell(), crc
        if crc and crc.is_expected:
            crc.read_up_to(file, self._start)
        if file.seek(0, 2) < self._start + math.prod(self.shape) * self.dtype.itemsize:
            raise EOFError("the file is shorter than its array")

    def __getitem__(self, rows: slice, /) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        count, width = stop - start, math.prod(self.shape[1:])
        values = np.empty(count * width, self.dtype)
        if self._order == "F":
            for i, column in enumerate(values.reshape(width, count)):
                self._read(i * self.shape[0] + start, column)
        else:
            self._read(start * width, values)
        return values.reshape((count, *self.shape[1:]), order=self._order)

    def _read(self, first: int, into: np.ndarray) -> None:
        offset, raw = self._start + first * self.dtype.itemsize, into.view(np.uint8).data
        self._file.seek(offset)
        if self._file.readinto(raw) < len(raw):  # type: ignore[attr-defined]
            raise EOFError("the file is shorter than its array")
        if self._crc:
            self._crc.add(offset, raw)


def npz_headers(archive: zipfile.ZipFile) -> dict[str, NpyHeader]:
    """Read the header of every array in an npz, keyed by the array's name."""
    headers = {}
    for name in archive.namelist():
        if name.endswith(".npy"):
            with archive.open(name) as member:
                headers[name.removesuffix(".npy")] = read_header(member)
    return headers


def find_npz_images(label: str, archive: zipfile.ZipFile, column: str | None) -> zipfile.ZipInfo:
    """Find the npz entry that holds the images, as opposed to labels or statistics.

    `column` is the array named with --column, if any.
    """
    headers = npz_headers(archive)
    shapes = {name: header.shape for name, header in headers.items()}
    pickled = [name for name, header in headers.items() if header.dtype.hasobject]
    if pickled and not any(len(shape) in (3, 4) for shape in shapes.values()):
        return archive.getinfo(f"{pickled[0]}.npy")  # NpyRows then refuses it as a pickle
    return archive.getinfo(f"{choose_array(label, shapes, column)}.npy")


def seek_entry(file: BinaryIO, entry: zipfile.ZipInfo) -> None:
    """Seek to the first data byte of a zip entry that is stored without compression."""
    file.seek(entry.header_offset)
    file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), 1)
