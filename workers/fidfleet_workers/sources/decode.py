"""Image files to pixels, in threads that work ahead of the network."""

import io
import warnings
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Self

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError
from PIL import ImageFile as pillow_files

from fidfleet_storage.errors import BadInput
from fidfleet_storage.prefetch import prefetch_map
from fidfleet_storage.records.sets import Preparation
from fidfleet_workers.sources import depth, limits
from fidfleet_workers.sources.container import ImageFile, reading
from fidfleet_workers.sources.preparation import prepare

REVISION = 1
"""Raise it when any file would give other pixels. It is part of the id of a shard of files."""

# Pillow's other formats include some that start outside programs.
_FORMATS = ("JPEG", "PNG", "PPM", "WEBP", "BMP", "TIFF", "GIF", "JPEG2000", "AVIF", "TGA")
_TASK_BYTES = 12 << 20
_TASK_IMAGES = 64
_AHEAD_BYTES = 512 << 20
_PILLOW_SETTINGS = (
    (pillow_files, "LOAD_TRUNCATED_IMAGES", False),
    (Image, "MAX_IMAGE_PIXELS", limits.MAX_PIXELS),
    (PngImagePlugin, "MAX_TEXT_CHUNK", limits.MAX_METADATA_BYTES),
    (PngImagePlugin, "MAX_TEXT_MEMORY", limits.MAX_METADATA_BYTES),
)


@dataclass
class DecodeStats:
    """What was in some files and is not in their 8-bit RGB pixels."""

    exif_rotated: int = 0
    transparent: int = 0
    several_frames: int = 0
    deep_peak: int | None = None  # the largest value in any file of more than 8 bits

    def __iadd__(self, other: Self) -> Self:
        self.exif_rotated += other.exif_rotated
        self.transparent += other.transparent
        self.several_frames += other.several_frames
        if other.deep_peak is not None:
            self.deep_peak = max(self.deep_peak or 0, other.deep_peak)
        return self


@dataclass(frozen=True)
class Decoded:
    """Consecutive images of one size."""

    pixels: np.ndarray  # (N, H, W, 3) uint8
    stats: DecodeStats


@dataclass
class _Task:
    files: list[tuple[ImageFile, pillow_files.ImageFile]] = field(default_factory=list)
    size: int = 0  # in bytes, of the files, their metadata and their pixels


def decode(
    files: Iterable[ImageFile],
    preparation: Preparation | None,
    threads: int,
    value_range: tuple[float, float] | None = None,
) -> Generator[Decoded, None, None]:
    """Decode in order. Memory is bounded, whatever the number and the size of the images."""
    work = partial(_decode_all, preparation=preparation, value_range=value_range)
    with pillow_settings():
        for runs in prefetch_map(
            work, _tasks(files), threads, lambda task: task.size / _AHEAD_BYTES
        ):
            yield from runs


@contextmanager
def pillow_settings() -> Iterator[None]:
    """Training scripts change these for the whole process. They get their own back afterwards."""
    before = [getattr(module, name) for module, name, _ in _PILLOW_SETTINGS]
    for module, name, value in _PILLOW_SETTINGS:
        setattr(module, name, value)
    try:
        yield
    finally:
        for (module, name, _), value in zip(_PILLOW_SETTINGS, before, strict=True):
            setattr(module, name, value)


def open_image(file: ImageFile) -> pillow_files.ImageFile:
    """Read the header alone. Call it under `pillow_settings`."""
    with reading(file.name):
        try:
            image = Image.open(io.BytesIO(file.data), formats=_FORMATS)
        except UnidentifiedImageError:
            cause = "is not an image that can be decoded here" if file.data else "is empty"
            raise BadInput(f"{file.name} {cause}. Replace or remove it.") from None
        except Image.DecompressionBombError:
            raise BadInput(
                f"{file.name} is past the limit of {limits.MAX_PIXELS:,} pixels. Shrink it."
            ) from None
    limits.check_pixels(file.name, *image.size)
    return image


def to_rgb(
    file: ImageFile, image: pillow_files.ImageFile, value_range: tuple[float, float] | None
) -> tuple[Image.Image, DecodeStats]:
    """Load the pixels of `open_image(file)`."""
    stats = DecodeStats(several_frames=_has_several_frames(image))
    converted: Image.Image = image
    with reading(file.name):
        if depth.is_deep(image):
            converted, stats.deep_peak = depth.to_8_bits(file.name, file.data, image, value_range)
        converted.load()
        rgb = converted if converted.mode == "RGB" else converted.convert("RGB")
        stats.transparent = _is_transparent(image)
    stats.exif_rotated = _is_rotated(image)
    return rgb, stats


def _tasks(files: Iterable[ImageFile]) -> Iterator[_Task]:
    task = _Task()
    for file in files:
        image = open_image(file)
        metadata = sum(len(each) for each in image.info.values() if isinstance(each, str | bytes))
        task.files.append((file, image))
        task.size += len(file.data) + metadata + 4 * image.width * image.height
        if task.size >= _TASK_BYTES or len(task.files) == _TASK_IMAGES:
            yield task
            task = _Task()
    if task.files:
        yield task


def _decode_all(
    task: _Task, preparation: Preparation | None, value_range: tuple[float, float] | None
) -> list[Decoded]:
    decoded = []
    while task.files:  # emptied, so that each file is freed as soon as it is done with
        file, image = task.files.pop(0)
        rgb, stats = to_rgb(file, image, value_range)
        with reading(file.name):
            decoded.append((np.asarray(prepare(rgb, preparation) if preparation else rgb), stats))
        image.close()
    runs = []
    for _, group in groupby(decoded, lambda each: each[0].shape):
        (pixels, tallies), total = zip(*group, strict=True), DecodeStats()
        for stats in tallies:
            total += stats
        runs.append(Decoded(np.stack(pixels), total))
    return runs


def _is_transparent(image: Image.Image) -> bool:
    if not image.has_transparency_data:
        return False
    alpha = (image if "A" in image.getbands() else image.convert("RGBA")).getchannel("A")
    return alpha.getextrema() != (255, 255)


def _has_several_frames(image: Image.Image) -> bool:
    if image.format == "MPO":  # a camera's JPEG, whose further frames are previews of the first
        return False
    try:
        return bool(getattr(image, "is_animated", False))
    except (SyntaxError, ValueError, OSError, IndexError):  # there is a second, which is damaged
        return True


def _is_rotated(image: Image.Image) -> bool:
    if "exif" not in image.info:
        return False
    try:
        return bool(image.getexif().get(ExifTags.Base.Orientation, 1) != 1)
    except (SyntaxError, ValueError, OSError):  # bad metadata does not spoil the pixels
        return False


# Dropping a palette's transparency is intended, and we have a pixel limit of our own.
warnings.filterwarnings("ignore", "Palette images with Transparency", module="PIL")
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
