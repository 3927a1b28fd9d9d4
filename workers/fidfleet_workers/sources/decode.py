"""Decodes image files to pixels, in threads that prefetch while the network runs."""

import io
import threading
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import chain, groupby
from operator import iadd
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import as_strided
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError
from PIL import ImageFile as pillow_files

from fidfleet_storage.errors import BadInput
from fidfleet_storage.prefetch import prefetch_map
from fidfleet_storage.records.sets import Preparation
from fidfleet_workers.sources import depth, limits
from fidfleet_workers.sources.container import ImageFile, reading
from fidfleet_workers.sources.fast_decode import PlainImage, plain_image
from fidfleet_workers.sources.preparation import prepare

REVISION = 1
"""Part of the id of each shard of files. Increase it if any file would decode to other pixels."""

# Only these formats are allowed, because some of Pillow's other decoders run external programs.
_FORMATS = ("JPEG", "PNG", "PPM", "WEBP", "BMP", "TIFF", "GIF", "JPEG2000", "AVIF", "TGA")
_TASK_BYTES = 3 << 20  # small enough that all the threads share the first batch of a shard
_TASK_IMAGES = 64
_TASKS_PER_THREAD = 3
_LIGHT_PIXELS = 48 * 48
_WORTH_A_VIEW_BYTES = 32 << 10
_PREFETCH_BYTES = 512 << 20  # the memory budget for prefetched tasks
_PILLOW_SETTINGS = (
    (pillow_files, "LOAD_TRUNCATED_IMAGES", False),
    (Image, "MAX_IMAGE_PIXELS", limits.MAX_PIXELS),
    (PngImagePlugin, "MAX_TEXT_CHUNK", limits.MAX_METADATA_BYTES),
    (PngImagePlugin, "MAX_TEXT_MEMORY", limits.MAX_METADATA_BYTES),
)
_settings_lock = threading.Lock()
_callers_settings: list[list[object]] = []  # one entry for each block that is running


_Opened = PlainImage | pillow_files.ImageFile


@dataclass
class DecodeStats:
    """Counts of the files that lost information on conversion to 8-bit RGB.

    Each field is stored in the field of `Provenance` that has the same name.

    Attributes:
        exif_rotated: Files with an EXIF orientation, which is not applied.
        transparent: Files with transparent pixels, whose alpha is dropped.
        several_frames: Files with several frames, of which only the first is read.
        deep_peak: The largest value in any file of more than 8 bits, or None if there was none.
    """

    exif_rotated: int = 0
    transparent: int = 0
    several_frames: int = 0
    deep_peak: int | None = None

    def __iadd__(self, other: Self) -> Self:
        self.exif_rotated += other.exif_rotated
        self.transparent += other.transparent
        self.several_frames += other.several_frames
        if other.deep_peak is not None:
            self.deep_peak = max(self.deep_peak or 0, other.deep_peak)
        return self


@dataclass(frozen=True)
class DecodedBatch:
    """Consecutive decoded images that have the same size."""

    pixels: np.ndarray  # (N, H, W, 3) uint8
    stats: DecodeStats  # of them all


@dataclass
class _Task:
    """The opened files that one thread decodes in one call."""

    files: list[tuple[ImageFile, _Opened]] = field(default_factory=list)
    size: int = 0  # total bytes of the files, their metadata and their decoded pixels


def decode(
    files: Iterable[ImageFile],
    preparation: Preparation | None,
    threads: int,
    value_range: tuple[float, float] | None = None,
) -> Generator[DecodedBatch, None, None]:
    """Decode files in order, yielding batches of images that have the same size.

    Memory use is bounded, whatever the number and the size of the images.

    Args:
        files: The encoded images.
        preparation: The resize and crop to apply to each image, if any.
        threads: The number of decoding threads.
        value_range: The stated range of the files that have more than 8 bits for each value.
    """
    work = partial(_decode_task, preparation=preparation, value_range=value_range)
    tasks, ahead = _group_into_tasks(files), _TASKS_PER_THREAD * threads
    with pillow_settings():
        for task in tasks:
            if preparation or not _is_light(task):
                for done in prefetch_map(work, chain([task], tasks), ahead, _memory_share, threads):
                    yield from done
            else:
                yield from work(task)


@contextmanager
def pillow_settings() -> Iterator[None]:
    """Apply fidfleet's values for Pillow's global settings, and restore the caller's on exit.

    Training scripts often change these settings for the whole process. If several threads are
    inside the block, the last to leave restores them.
    """
    with _settings_lock:
        first = _callers_settings[:1] or [[getattr(m, name) for m, name, _ in _PILLOW_SETTINGS]]
        _callers_settings.extend(first)
        for module, name, value in _PILLOW_SETTINGS:
            setattr(module, name, value)
    try:
        yield
    finally:
        with _settings_lock:
            values = _callers_settings.pop()
            if not _callers_settings:
                for (module, name, _), before in zip(_PILLOW_SETTINGS, values, strict=True):
                    setattr(module, name, before)


def open_image(file: ImageFile) -> pillow_files.ImageFile:
    """Open an image and check its size, reading only the header. Call under `pillow_settings`."""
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
    """Decode an image to 8-bit RGB, and report what the conversion dropped.

    `image` is the result of `open_image(file)`. `value_range` is the stated range, and applies only
    if the file has more than 8 bits for each value.
    """
    stats = DecodeStats(several_frames=_has_several_frames(image))
    converted: Image.Image = image
    with reading(file.name):
        if depth.is_high_bit_depth(image):
            converted, stats.deep_peak = depth.to_8_bits(file.name, file.data, image, value_range)
        converted.load()
        rgb = converted if converted.mode == "RGB" else converted.convert("RGB")
        stats.transparent = is_transparent(image)
    stats.exif_rotated = _is_rotated(image)
    return rgb, stats


def _group_into_tasks(files: Iterable[ImageFile]) -> Iterator[_Task]:
    task = _Task()
    for file in files:
        image: _Opened = plain_image(file) or open_image(file)
        if not isinstance(image, PlainImage):
            task.size += sum(len(v) for v in image.info.values() if isinstance(v, str | bytes))
        task.files.append((file, image))
        task.size += len(file.data) + 4 * image.width * image.height
        if task.size >= _TASK_BYTES or len(task.files) == _TASK_IMAGES:
            yield task
            task = _Task()
    if task.files:
        yield task


def _is_light(task: _Task) -> bool:
    """Whether there is so little to decode that threads would only contend for Python's lock."""
    return all(
        isinstance(image, PlainImage)
        and (image.pixels is not None or image.width * image.height <= _LIGHT_PIXELS)
        for _, image in task.files
    )


def _memory_share(task: _Task) -> float:
    return task.size / _PREFETCH_BYTES


def _decode_task(
    task: _Task, preparation: Preparation | None, value_range: tuple[float, float] | None
) -> list[DecodedBatch]:
    if not preparation and (batch := _decode_in_place(task)):
        return [batch]
    decoded = []
    while task.files:  # popping frees each file's memory as soon as it is decoded
        decoded.append(_decode_one(*task.files.pop(0), preparation, value_range))
    groups = (zip(*group, strict=True) for _, group in groupby(decoded, lambda each: each[0].shape))
    return [DecodedBatch(_stacked(pixels), reduce(iadd, stats)) for pixels, stats in groups]


def _decode_in_place(task: _Task) -> DecodedBatch | None:
    """Decode the usual task, of intact RGB files that have one size, straight into its batch."""
    plain = [
        i for _, i in task.files if isinstance(i, PlainImage) and i.decoder and i.channels == 3
    ]
    if len(plain) < len(task.files) or len({image[:2] for image in plain}) > 1:
        return None
    pixels = np.empty((len(plain), *plain[0][:3]), np.uint8)
    for (file, _), image, out in zip(task.files, plain, pixels, strict=True):
        if image.decode(file.data, out) is None:
            return None
    return DecodedBatch(pixels, DecodeStats())


def _stacked(images: Sequence[np.ndarray]) -> np.ndarray:
    """Stack images of one shape, without copying them if they are neighbours in one array."""
    first = images[0]
    if first.base is not None and first.flags.writeable and first.nbytes >= _WORTH_A_VIEW_BYTES:
        start, step = first.ctypes.data, first.nbytes
        if all(
            each.base is first.base
            and each.flags.c_contiguous
            and each.ctypes.data == start + i * step
            for i, each in enumerate(images)
        ):
            return as_strided(first, (len(images), *first.shape), (step, *first.strides))
    return np.array(images)


def _decode_one(
    file: ImageFile,
    image: _Opened,
    preparation: Preparation | None,
    value_range: tuple[float, float] | None,
) -> tuple[np.ndarray, DecodeStats]:
    if isinstance(image, PlainImage) and (pixels := image.decode(file.data)) is not None:
        stats = DecodeStats()
        if image.channels == 1:
            pixels = np.concatenate([pixels] * 3, axis=2)
        elif image.channels == 4:
            pixels, stats.transparent = pixels[..., :3], int(pixels[..., 3].min() < 255)
        if preparation:
            pixels = np.asarray(prepare(Image.fromarray(pixels), preparation))
        return pixels, stats
    with closing(open_image(file) if isinstance(image, PlainImage) else image) as opened:
        rgb, stats = to_rgb(file, opened, value_range)
        with reading(file.name):
            return np.asarray(prepare(rgb, preparation) if preparation else rgb), stats


def is_transparent(image: Image.Image) -> bool:
    """Whether any pixel of an image is less than fully opaque."""
    if not image.has_transparency_data:
        return False
    alpha = (image if "A" in image.getbands() else image.convert("RGBA")).getchannel("A")
    return alpha.getextrema() != (255, 255)


def _has_several_frames(image: Image.Image) -> bool:
    if image.format == "MPO":  # a camera's JPEG, whose extra frames are only previews
        return False
    try:
        return bool(getattr(image, "is_animated", False))
    except (SyntaxError, ValueError, OSError, IndexError):  # a second frame exists but is damaged
        return True


def _is_rotated(image: Image.Image) -> bool:
    if "exif" not in image.info:
        return False
    try:
        return bool(image.getexif().get(ExifTags.Base.Orientation, 1) != 1)
    except (SyntaxError, ValueError, OSError):  # the pixels are usable despite bad metadata
        return False


# Neither warning applies: transparency is dropped on purpose, and `open_image` limits the size.
warnings.filterwarnings("ignore", "Palette images with Transparency", module="PIL")
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
