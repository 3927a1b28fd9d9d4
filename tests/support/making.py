"""Images and files for tests."""

import io
import os
import tarfile
import time
from pathlib import Path

import numpy as np
from PIL import Image


def pictures(count, seed=0, height=12, width=10):
    return np.random.RandomState(seed).randint(0, 256, (count, height, width, 3), dtype=np.uint8)


def encoded(pixels, kind="PNG"):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, kind)
    return buffer.getvalue()


def named_files(images):
    return {f"{index:04d}.png": encoded(pixels) for index, pixels in enumerate(images)}


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder


def write_folder(folder, images):
    return write_files(folder, named_files(images))


def write_tar(path, files, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return path


def write_settled(path, text):
    """Write a checkpoint that is old enough for a watch to take it as complete."""
    Path(path).write_text(str(text))
    os.utime(path, (time.time() - 120,) * 2)
