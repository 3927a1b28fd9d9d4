"""Converts image files that have more than 8 bits for each value to 8 bits."""

import io

import numpy as np
from PIL import Image, ImageFile

from fidfleet_storage.errors import BadInput
from fidfleet_workers.sources.value_range import to_pixels

FULL_RANGE = (0, 65535)
MAX_14_BIT = 2**14 - 1  # a 16-bit set with no value above this really has 14 bits or fewer


def is_high_bit_depth(image: ImageFile.ImageFile) -> bool:
    """Tell from the header whether an image has more than 8 bits for each value.

    Call it before the pixels are loaded, since loading discards the header details that it reads.
    """
    return (
        image.mode.startswith(("I", "F"))
        or _raw_mode(image)[:-1].endswith(";16")
        or _is_16_bit_ppm(image)
    )


def to_8_bits(
    name: str, data: bytes, image: ImageFile.ImageFile, stated: tuple[float, float] | None
) -> tuple[Image.Image, int]:
    """Scale a high-bit-depth image to 8 bits, and return it with its largest original value.

    Args:
        name: The file's full name, for error messages.
        data: The file's bytes, from which the low bytes of 16-bit colour values are read.
        image: The opened file, for which `is_high_bit_depth` is true.
        stated: The range given with --value-range. Without one, 16-bit files use 0..65535.
    """
    is_grey = image.mode.startswith(("I", "F"))
    if stated:
        values = np.asarray(image) if is_grey else _colour_values(name, data, image)
        if not stated[0] <= values.min() <= values.max() <= stated[1]:
            raise BadInput(
                f"{name} holds values from {values.min():g} to {values.max():g}, outside the "
                f"stated {stated[0]:g} to {stated[1]:g}. State a range that holds them all."
            )
        return Image.fromarray(to_pixels(values, *stated)), int(values.max())
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        raise BadInput(
            f"{name} has 32-bit or signed pixels of unknown range. State it with --value-range "
            "LOW,HIGH (or --reference-value-range), or save it with 8 or 16 bits."
        )
    if is_grey:  # Pillow's own conversion would clip every value above 255 to white
        values = np.asarray(image)
        return Image.fromarray(np.rint(values / 257).astype(np.uint8)), int(values.max())
    if _is_16_bit_ppm(image):
        return image, int(_colour_values(name, data, image).max())
    return image, int(np.asarray(image.convert("RGB")).max()) * 256 + 255  # low byte was dropped


def check_range_of_8_bits(label: str, stated: tuple[float, float]) -> None:
    """Refuse a stated range other than 0..255, for a set in which every file is 8-bit."""
    if stated != (0, 255):
        raise BadInput(
            f"{label} has 8-bit pixels, whose range is always 0 to 255. "
            "Leave out --value-range (or --reference-value-range)."
        )


def check_uses_range(label: str, peak: int) -> None:
    """Refuse a set of 16-bit files whose values are so small that they would be nearly black.

    Call it only if no range was stated. `peak` is the largest value in any 16-bit file of the set.
    """
    if 0 < peak <= MAX_14_BIT:
        bits = next(each for each in (8, 10, 12, 14) if peak < 2**each)
        raise BadInput(
            f"The 16-bit files of {label} hold no value above {peak:,}, so they would be scored as "
            f"nearly black. State their range: --value-range 0,{2**bits - 1} (or "
            "--reference-value-range), or 0,65535 if they really are that dark."
        )


def _is_16_bit_ppm(image: ImageFile.ImageFile) -> bool:
    """Tell whether an image is a colour PPM whose header gives a maximum value of 65535.

    Pillow scales a PPM by the maximum in its header. But writers put 65535 there for any data
    stored in 16 bits, so that value does not show the real range.
    """
    return any(tile.codec_name == "ppm" and tile.args == ("RGB", 65535) for tile in image.tile)


def _raw_mode(image: ImageFile.ImageFile) -> str:
    """Return the file's pixel layout, such as RGB;16B for three big-endian 16-bit values."""
    arguments = image.tile[0].args if image.tile else None
    mode = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    return mode if isinstance(mode, str) else ""


def _colour_values(name: str, data: bytes, image: ImageFile.ImageFile) -> np.ndarray:
    """Read the full 16-bit values of a colour image, as (H, W, 3) uint16.

    Pillow keeps only the high byte of each value. Decoding again with the byte order swapped gives
    the low byte.
    """
    if _is_16_bit_ppm(image):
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
