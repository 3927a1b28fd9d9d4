"""Writes a job's generated samples out of the store, for --save-samples."""

import os
import zipfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image

from fidfleet.results.features import StoredFeatures
from fidfleet_storage.backends.atomic import atomic_write
from fidfleet_storage.errors import BadInput, JobFailed, Missing
from fidfleet_storage.records.job import Job
from fidfleet_storage.records.sets import Output
from fidfleet_workers.generators import streams
from fidfleet_workers.sources.inputs import Inputs


def check_destination(location: str) -> None:
    """Raise `BadInput` unless `location` is a new path or an empty folder, local and writable.

    It is called before any work, so that earlier samples are never overwritten or mixed with new
    ones.
    """
    path = Path(location).expanduser()
    if "://" in location or not os.access(path.absolute().parent, os.W_OK):
        raise BadInput(
            f"Cannot save samples as {location}. Give a path in a local, writable folder."
        )
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise BadInput(
            f"{location} exists. Give --save-samples a new .npz file, or an empty folder."
        )


def save_samples(inputs: Inputs, job: Job, location: str) -> None:
    """Write a job's samples as an .npz file in ADM's layout, or else as a folder of PNG files."""
    path = Path(location).expanduser()
    stored = StoredFeatures(inputs, job.samples, job.protocols[0]).stream(Output("images"))
    blocks = (each.rows for each in stored)
    write = _write_npz if path.suffix.lower() == ".npz" else _write_pngs
    try:
        with atomic_write(path) as temporary:
            write(temporary, job, blocks)
    except Missing as error:
        raise JobFailed(f"{error} Run the command again to regenerate those samples.") from error


def _write_pngs(folder: Path, job: Job, blocks: Iterator[np.ndarray]) -> None:
    folder.mkdir()
    digits = max(6, len(str(job.samples.count - 1)))
    for index, pixels in enumerate(chain.from_iterable(blocks)):
        Image.fromarray(pixels).save(folder / f"{index:0{digits}d}.png", compress_level=3)


def _write_npz(path: Path, job: Job, blocks: Iterator[np.ndarray]) -> None:
    count, generator, first = job.samples.count, job.samples.generator, next(blocks)
    with zipfile.ZipFile(path, "w") as archive:
        with archive.open("arr_0.npy", "w", force_zip64=True) as entry:
            header = {"descr": "|u1", "fortran_order": False, "shape": (count, *first.shape[1:])}
            np.lib.format.write_array_header_1_0(entry, header)
            for block in chain([first], blocks):
                if block.shape[1:] != first.shape[1:]:
                    raise BadInput("An npz needs samples of one size. Save them to a folder.")
                entry.write(block.data)
        if generator and generator.classes:
            with archive.open("arr_1.npy", "w") as entry:
                np.lib.format.write_array(entry, streams.labels(generator, range(count)))
