"""Image files with more than 8 bits for each value."""

import io

import numpy as np
from PIL import Image, ImageFile

from fidfleet_storage.errors import BadInput
from fidfleet_workers.sources.value_range import quantiser

FULL_RANGE = (0, 65535)
SMALL_PEAK = 2**14 - 1  # a set that never passes this holds values of 14 bits or fewer


def is_deep(image: ImageFile.ImageFile) -> bool:
    """From the header. Call it before the pixels are loaded."""
    return (
        image.mode.startswith(("I", "F"))
        or _raw_mode(image)[:-1].endswith(";16")
        or _is_deep_ppm(image)
    )


def to_8_bits(
    name: str, data: bytes, image: ImageFile.ImageFile, stated: tuple[float, float] | None
) -> tuple[Image.Image, int]:
    """An image for which `is_deep` holds, and its largest value."""
    is_grey = image.mode.startswith(("I", "F"))
    if stated:
        values = np.asarray(image) if is_grey else _colour_values(name, data, image)
        if not stated[0] <= values.min() <= values.max() <= stated[1]:
            raise BadInput(
                f"{name} holds values from {values.min():g} to {values.max():g}, outside the "
                f"stated {stated[0]:g} to {stated[1]:g}. State a range that holds them all."
            )
        scale, offset = quantiser(*stated)
        pixels = (values.astype(np.float32) * scale + offset).clip(0, 255).astype(np.uint8)
        return Image.fromarray(pixels), int(values.max())
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        raise BadInput(
            f"{name} has 32-bit or signed pixels of unknown range. State it with --value-range "
            "LOW,HIGH (or --reference-value-range), or save it with 8 or 16 bits."
        )
    if is_grey:  # Pillow's own conversion would clip it to white
        values = np.asarray(image)
        return Image.fromarray(np.rint(values / 257).astype(np.uint8)), int(values.max())
    if _is_deep_ppm(image):
        return image, int(_colour_values(name, data, image).max())
    return image, int(np.asarray(image.convert("RGB")).max()) * 256 + 255  # it keeps the high byte


def check_range_of_8_bits(label: str, stated: tuple[float, float]) -> None:
    """For a set in which no file has more."""
    if stated != (0, 255):
        raise BadInput(
            f"{label} has 8-bit pixels, whose range is always 0 to 255. "
            "Leave out --value-range (or --reference-value-range)."
        )


def check_uses_range(label: str, peak: int) -> None:
    """`peak` is the largest value in any 16-bit file of a set whose range was not stated."""
    if 0 < peak <= SMALL_PEAK:
        bits = next(each for each in (8, 10, 12, 14) if peak < 2**each)
        raise BadInput(
            f"The 16-bit files of {label} hold no value above {peak:,}, so they would be scored as "
            f"nearly black. State their range: --value-range 0,{2**bits - 1} (or "
            "--reference-value-range), or 0,65535 if they really are that dark."
        )


def _is_deep_ppm(image: ImageFile.ImageFile) -> bool:
    """A PPM states its own range, which Pillow applies. But writers state 65535 for any 16 bits."""
    return any(tile.codec_name == "ppm" and tile.args == ("RGB", 65535) for tile in image.tile)


def _raw_mode(image: ImageFile.ImageFile) -> str:
    """How the file lays out a pixel, such as RGB;16B for three big-endian 16-bit values."""
    arguments = image.tile[0].args if image.tile else None
    mode = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    return mode if isinstance(mode, str) else ""


def _colour_values(name: str, data: bytes, image: ImageFile.ImageFile) -> np.ndarray:
    """(H, W, 3) uint16. Pillow keeps each value's high byte, so the low one is read separately."""
    if _is_deep_ppm(image):
        values = np.frombuffer(data, ">u2", 3 * image.height * image.width, image.tile[0].offset)
        return values.reshape(image.height, image.width, 3)
    mode = _raw_mode(image)
    if not mode.startswith("RGB"):
        raise BadInput(f"{name} cannot be read with all its 16 bits. Save it as grey or as RGB.")
    swapped = mode[:-1] + ("L" if mode.endswith("B") else "B")
    low = Image.open(io.BytesIO(data), formats=[str(image.format)])
    low.tile = [
        tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
        for tile in low.tile
    ]
    return np.asarray(np.asarray(image, np.uint16) * 256 + np.asarray(low))[..., :3]
