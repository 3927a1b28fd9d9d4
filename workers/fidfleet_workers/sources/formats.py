"""Opens a container according to its file extension, unpacking it first if necessary."""

import bz2
import gzip
import lzma
import uuid
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, BinaryIO

from fidfleet_storage.blobs.cache import make_room_in
from fidfleet_storage.errors import WorkerUnusable
from fidfleet_workers.sources import limits, names
from fidfleet_workers.sources.archives import Tar, Zip
from fidfleet_workers.sources.arrays import Array
from fidfleet_workers.sources.container import Container, ReadOptions
from fidfleet_workers.sources.entry_crc import EntryCrc
from fidfleet_workers.sources.hdf5_files import open_hdf5
from fidfleet_workers.sources.numpy_files import NpyRows, find_npz_images, read_header, seek_entry
from fidfleet_workers.sources.tables import open_arrow, open_parquet

_DECOMPRESSORS: dict[str, Callable[..., IO[bytes] | gzip.GzipFile]] = {
    "gz": gzip.open,
    "tgz": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
}
_MIN_FREE_DISK_BYTES = 256 << 20


def open_container(
    name: str, label: str, file: BinaryIO, options: ReadOptions, crc: EntryCrc | None = None
) -> Container:
    """Open a container that needs no unpacking, or that `unpack` has already unpacked.

    The extension of `name` selects the format. `label` names the file in error messages.
    `crc` is told what is read from an npz.
    """
    match names.container_format(name):
        case "zip":
            return Zip(label, file, options)
        case "tar":
            return Tar(label, file, options)
        case "hdf5":
            return open_hdf5(label, file, options)
        case "parquet":
            return open_parquet(label, file, options)
        case "arrow":
            return open_arrow(label, file, options)
        case "npz":
            entry = find_npz_images(label, zipfile.ZipFile(file), options.column)
            seek_entry(file, entry)
            if crc:
                crc.expect(entry, file.tell())
    return Array(label, NpyRows(label, file, crc), options)


def unpack(
    label: str, file: BinaryIO, options: ReadOptions, scratch: Path, remote: bool
) -> Path | None:
    """Copy a container to a plain local file, if it does not allow efficient random access.

    That applies to compressed files; to remote arrays in Fortran order, where reading a row would
    take one request for each pixel; and to remote Arrow streams, which have no index. Returns the
    copy's path, or None if the container can be read as it is.

    Args:
        label: The file's full name, whose extension selects the format.
        file: The open container.
        options: The read options, whose `column` selects the array of an npz.
        scratch: The folder to write the copy in.
        remote: Whether the file is on S3.
    """
    match names.container_format(label):
        case "compressed tar":
            stream = _DECOMPRESSORS[label.lower().rpartition(".")[2]](file)
            return _save_copy(label, stream, scratch, ".tar")
        case "npz":
            archive = zipfile.ZipFile(file)
            entry = find_npz_images(label, archive, options.column)
            limits.check_bytes(label, entry.file_size, limits.MAX_UNPACKED_BYTES)
            compressed = entry.compress_type != zipfile.ZIP_STORED
            if compressed or (remote and read_header(archive.open(entry)).fortran_order):
                return _save_copy(label, archive.open(entry), scratch, ".npy")
        case "npy" if remote and read_header(file).fortran_order:
            file.seek(0)
            return _save_copy(label, file, scratch, ".npy")
        case "arrow" if remote:
            return _save_copy(label, file, scratch, ".arrow")
    return None


def _save_copy(label: str, stream: IO[bytes] | gzip.GzipFile, scratch: Path, suffix: str) -> Path:
    """Write a stream to a new file in `scratch`, stopping before the disk fills up."""
    path = scratch / f"{uuid.uuid4().hex}{suffix}"
    with path.open("wb") as plain:
        while piece := stream.read(1 << 22):
            limits.check_bytes(label, plain.tell(), limits.MAX_UNPACKED_BYTES)
            if make_room_in(scratch) < _MIN_FREE_DISK_BYTES:
                raise WorkerUnusable(
                    f"There is no room to unpack {label} in {scratch.parent}. "
                    "Make room there, or set FIDFLEET_CACHE to another folder."
                )
            plain.write(piece)
    return path
