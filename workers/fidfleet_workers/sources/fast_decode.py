"""Decodes ordinary PNG, JPEG and PPM files without Pillow, to the same pixels.

libspng and libjpeg-turbo are called through imagecodecs, which holds Python's lock only briefly.
A file with anything unusual in it, such as EXIF, a palette, 16 bits or damage, is left to Pillow.
"""

import re
import struct
import zlib
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
from PIL import features

from fidfleet_workers.sources import limits
from fidfleet_workers.sources.container import ImageFile

# It is a dependency, but a bare checkout must still be able to compute a shard.
imagecodecs: Any = import_module("imagecodecs") if find_spec("imagecodecs") else None

crc32: Callable[..., int] = imagecodecs.deflate_crc32 if imagecodecs else zlib.crc32
"""Takes the bytes, and the CRC of any before them."""

_PNG_START, _PNG_END = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"\0\0\0\0IEND\xaeB`\x82"
_PNG_HEADER, _PNG_CHUNK, _PNG_FIRST_CHUNK = struct.Struct(">16xIIBB"), struct.Struct(">I4s"), 33
_PNG_CHANNELS = {0: 1, 2: 3, 6: 4}  # by the type of colour
# Neither decoder applies these. Pillow refuses one with a wrong checksum, so that is checked too.
_PNG_METADATA = b"bKGD", b"cHRM", b"gAMA", b"pHYs", b"sRGB", b"tEXt", b"tIME"

_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_JPEG_SEGMENT, _JPEG_FRAME = struct.Struct(">HH"), struct.Struct(">4xBHHB")
_JPEG_FRAMES, _JPEG_SCAN = (0xFFC0, 0xFFC2), 0xFFDA  # baseline and progressive
_JPEG_TABLES = 0xFFC4, 0xFFDB, 0xFFDD, 0xFFE0, 0xFFFE  # with restarts, JFIF and comments
# Pillow can be built with the original libjpeg, which gives other pixels.
_HAS_SAME_JPEG = imagecodecs and features.check_feature("libjpeg_turbo")

_PPM_HEADER = re.compile(rb"P6 ([1-9]\d{0,8}) ([1-9]\d{0,8}) 255\n")


class PlainImage(NamedTuple):
    """An image that needs no Pillow.

    Attributes:
        channels: 1 for grey, 3 for RGB or 4 for RGBA.
        decoder: The function of imagecodecs that decodes it, unless it is not compressed.
        pixels: In that case, its (H, W, 3) pixels.
    """

    height: int
    width: int
    channels: int
    decoder: Any = None
    pixels: np.ndarray | None = None

    def decode(self, data: bytes, out: np.ndarray | None = None) -> np.ndarray | None:
        """Return the (H, W, channels) uint8 pixels, using `out` for any that are decoded.

        Returns None if the file is damaged, which is for Pillow to report.
        """
        if self.pixels is not None:
            return self.pixels
        out = np.empty(self[:3], np.uint8) if out is None else out
        try:
            self.decoder(data, out=out[..., 0] if self.channels == 1 else out)
        except (RuntimeError, ValueError):
            return None
        return out


def plain_image(file: ImageFile) -> PlainImage | None:
    """Read a file's header. Return None if it must be opened with Pillow."""
    _, data, pixels = file
    found = None
    try:
        if pixels is not None:
            found = PlainImage(len(pixels), pixels.shape[1], 3, None, pixels)
        elif data.startswith(_PNG_START):
            found = _plain_png(data) if imagecodecs and data.endswith(_PNG_END) else None
        elif data.startswith(_JPEG_START):
            found = _plain_jpeg(data) if _HAS_SAME_JPEG and data.endswith(_JPEG_END) else None
        elif header := _PPM_HEADER.match(data):
            shape = int(header[2]), int(header[1]), 3
            pixels = np.frombuffer(data, np.uint8, offset=header.end()).reshape(shape)
            found = PlainImage(*shape, None, pixels)
    except (struct.error, ValueError):  # it is cut off, or has more than its header says
        return None
    return found if found and 0 < found.width * found.height <= limits.MAX_PIXELS else None


def _plain_png(data: bytes) -> PlainImage | None:
    width, height, bits, colour = _PNG_HEADER.unpack_from(data)
    if bits != 8 or colour not in _PNG_CHANNELS:
        return None
    position, end = _PNG_FIRST_CHUNK, len(data) - len(_PNG_END)
    while position < end:
        length, kind = _PNG_CHUNK.unpack_from(data, position)
        start, position = position + 4, position + length + 12
        if kind != b"IDAT" and not (kind in _PNG_METADATA and _is_harmless(data[start:position])):
            return None
    found = PlainImage(height, width, _PNG_CHANNELS[colour], imagecodecs.spng_decode)
    return found if position == end else None


def _is_harmless(chunk: bytes) -> bool:
    """Check the type, data and checksum of a chunk. Pillow reads EXIF from a text of that name."""
    is_whole = crc32(chunk[:-4]) == int.from_bytes(chunk[-4:])
    return is_whole and not chunk.startswith(b"tEXtexif\0")


def _plain_jpeg(data: bytes) -> PlainImage | None:
    position, found = len(_JPEG_START), None
    while True:
        marker, length = _JPEG_SEGMENT.unpack_from(data, position)
        if marker == _JPEG_SCAN:
            return found
        if marker in _JPEG_FRAMES:
            bits, height, width, channels = _JPEG_FRAME.unpack_from(data, position)
            if bits != 8 or channels not in (1, 3):
                return None
            found = PlainImage(height, width, channels, imagecodecs.jpeg8_decode)
        elif marker not in _JPEG_TABLES:
            return None
        position += 2 + length
