"""Image files to pixels, in threads that work ahead of the network."""

import io
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from fidfleet_storage.ahead import map_ahead
from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.sets import Preparation
from fidfleet_workers.sources import limits
from fidfleet_workers.sources.container import ImageFile, reading
from fidfleet_workers.sources.preparation import prepare

# Pillow's other formats include some that start outside programs.
_FORMATS = ("JPEG", "PNG", "PPM", "WEBP", "BMP", "TIFF", "GIF", "JPEG2000", "AVIF", "TGA")
_TASK_PIXELS = 1 << 21
_TASK_IMAGES = 64


@dataclass(frozen=True)
class Decoded:
    """Consecutive images of one size."""

    pixels: np.ndarray  # (N, H, W, 3) uint8
    exif_rotated: int


def decode(
    files: Iterable[ImageFile], preparation: Preparation | None, threads: int
) -> Iterator[Decoded]:
    """Decode in order. Memory is bounded by `threads`, whatever the number of images."""
    for runs in map_ahead(partial(_decode_all, preparation=preparation), _tasks(files), threads):
        yield from runs


def _tasks(files: Iterable[ImageFile]) -> Iterator[list[tuple[str, Image.Image]]]:
    task: list[tuple[str, Image.Image]] = []
    pixels = 0
    for file in files:
        image = _open(file)
        task.append((file.name, image))
        pixels += image.width * image.height
        if pixels >= _TASK_PIXELS or len(task) == _TASK_IMAGES:
            yield task
            task, pixels = [], 0
    if task:
        yield task


def _open(file: ImageFile) -> Image.Image:
    """Read the header alone."""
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


def _decode_all(
    task: list[tuple[str, Image.Image]], preparation: Preparation | None
) -> list[Decoded]:
    decoded = []
    for name, image in task:
        with reading(name):
            rgb = _to_rgb(name, image)
            pixels = np.asarray(prepare(rgb, preparation) if preparation else rgb)
            decoded.append((pixels, _is_rotated(image)))
        image.close()
    runs = [list(run) for _, run in groupby(decoded, lambda each: each[0].shape)]
    return [Decoded(np.stack([p for p, _ in run]), sum(r for _, r in run)) for run in runs]


def _to_rgb(name: str, image: Image.Image) -> Image.Image:
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        raise BadInput(f"{name} has 32-bit pixels of unknown range. Save it with 8 or 16 bits.")
    if image.mode.startswith("I"):
        # Pillow's own conversion would clip 16-bit grey to white.
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    return image if image.mode == "RGB" else image.convert("RGB")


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
