"""Users' HDF5 files, read without following any reference to another file."""

from dataclasses import replace
from typing import BinaryIO

import h5py

from fidfleet_storage.errors import BadInput
from fidfleet_workers.sources.arrays import Array, choose_array
from fidfleet_workers.sources.container import ReadOptions


def open_hdf5(label: str, file: BinaryIO, options: ReadOptions) -> Array:
    root = h5py.File(file, "r")
    shapes: dict[str, tuple[int, ...]] = {}

    def note(name: str, item: h5py.HLObject) -> None:
        if isinstance(item, h5py.Dataset):
            shapes[name] = item.shape or ()

    root.visititems(note)  # visits hard links only, and so never leaves this file
    name = choose_array(label, shapes, options.column and options.column.lstrip("/"))
    dataset = root[name]
    if dataset.is_virtual or dataset.external:
        raise BadInput(
            f"{label} keeps {name} in other files, which are never followed. "
            "Give the file that holds the pixels."
        )
    stride = dataset.chunks[0] if dataset.chunks else 1
    return Array(label, dataset, replace(options, column=name), stride)
