"""Reads users' HDF5 files, without following any reference to another file."""

import math
from dataclasses import replace
from typing import BinaryIO

import h5py

from fidfleet_storage.errors import BadInput
from fidfleet_workers.sources.arrays import Array, choose_array
from fidfleet_workers.sources.container import Contents, ReadOptions


def open_hdf5(label: str, file: BinaryIO, options: ReadOptions) -> Array:
    """Open the HDF5 dataset that holds the images: `options.column`, or the only candidate."""
    root = h5py.File(file, "r")
    shapes: dict[str, tuple[int, ...]] = {}

    def record_shape(name: str, item: h5py.HLObject) -> None:
        if isinstance(item, h5py.Dataset):
            shapes[name] = item.shape or ()

    root.visititems(record_shape)  # visits hard links only, and so never leaves this file
    name = choose_array(label, shapes, options.column and options.column.lstrip("/"))
    dataset = root[name]
    if dataset.is_virtual or dataset.external:
        raise BadInput(
            f"{label} keeps {name} in other files, which are never followed. "
            "Give the file that holds the pixels."
        )
    chunk_rows = dataset.chunks[0] if dataset.chunks else 1
    return _Hdf5Array(label, dataset, replace(options, column=name), chunk_rows)


class _Hdf5Array(Array):
    """An array backed by an HDF5 dataset."""

    def scan(self) -> Contents:
        """List the rows, refusing a dataset that was only partly written."""
        if not _is_fully_written(self._rows):
            raise BadInput(
                f"Parts of {self._options.column} in {self._label} were never written, and would "
                "be scored as blank images. Finish writing it, or resize it to the rows it has."
            )
        return super().scan()


def _is_fully_written(dataset: h5py.Dataset) -> bool:
    """Tell whether every chunk is stored. HDF5 silently reads a missing one as a fill value."""
    if not dataset.chunks:
        return not dataset.size or bool(dataset.id.get_storage_size())
    sides = zip(dataset.shape, dataset.chunks, strict=True)
    return bool(dataset.id.get_num_chunks() >= math.prod(-(-side // by) for side, by in sides))
