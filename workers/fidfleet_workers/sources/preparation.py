"""Centre crops and resizes that are applied to a set before any protocol."""

from collections.abc import Callable

import numpy as np
from PIL import Image

from fidfleet_storage.errors import BadInput, unknown
from fidfleet_storage.records.sets import Preparation
from fidfleet_workers.sources import limits


def parse_preparation(text: str) -> Preparation:
    """Parse the value of --prepare: `adm:SIZE`, `course` or `course:SIZE`."""
    preset, _, size = text.partition(":")
    if preset not in _PRESETS:
        raise unknown("preparation", preset, _PRESETS)
    size = size or ("299" if preset == "course" else "")
    if not size.isdecimal() or not 0 < int(size) <= 8192:
        raise BadInput(f"The preparation {text!r} needs a size up to 8192, as in {preset}:256.")
    return Preparation(preset, int(size))


def prepare(image: Image.Image, preparation: Preparation) -> Image.Image:
    """Resize an image's short side to the preparation's size, and crop the centre square."""
    return _PRESETS[preparation.preset](image, preparation.size)


def prepare_all(pixels: np.ndarray, preparation: Preparation) -> np.ndarray:
    """Apply `prepare` to each image of an (N, H, W, 3) uint8 array."""
    return np.stack([np.asarray(prepare(Image.fromarray(each), preparation)) for each in pixels])


def _adm(image: Image.Image, size: int) -> Image.Image:
    """Halve with a box filter while possible, then resize bicubically and crop, as ADM does."""
    while min(image.size) >= 2 * size:
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    scale = size / min(image.size)
    width, height = round(image.width * scale), round(image.height * scale)
    limits.check_pixels("The prepared image", width, height)
    left, top = (width - size) // 2, (height - size) // 2
    resized = image.resize((width, height), Image.Resampling.BICUBIC)
    return resized.crop((left, top, left + size, top + size))


def _course(image: Image.Image, size: int) -> Image.Image:
    """Resize bilinearly and crop, rounding as the course's torchvision Resize and CenterCrop do."""
    width, height = (int(size * side / min(image.size)) for side in image.size)
    limits.check_pixels("The prepared image", width, height)
    left, top = round((width - size) / 2), round((height - size) / 2)
    resized = image.resize((width, height), Image.Resampling.BILINEAR)
    return resized.crop((left, top, left + size, top + size))


_PRESETS: dict[str, Callable[[Image.Image, int], Image.Image]] = {"adm": _adm, "course": _course}
