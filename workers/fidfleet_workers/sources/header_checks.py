"""Cheap checks for truncated and 16-bit image files, made while a set is hashed.

Only the files whose header or end marker looks suspicious are decoded.
"""

import re
import threading
from dataclasses import dataclass, field

from fidfleet_storage.errors import BadInput
from fidfleet_workers.sources import depth
from fidfleet_workers.sources.container import ImageFile
from fidfleet_workers.sources.decode import open_image, pillow_settings, to_rgb

_JPEG, _JPEG_SCAN, _JPEG_END = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"
_PNG, _PNG_BIT_DEPTH = b"\x89PNG", slice(24, 25)
_ALWAYS_8_BITS = re.compile(rb"P6\s+\d+\s+\d+\s+255\s|RIFF|GIF8|BM")  # array rows use P6


@dataclass
class HeaderChecks:
    """Accumulates the results of the checks over the files of one set, from any thread.

    Attributes:
        cut_off: The number of truncated files.
        deep_peak: The largest value in any 16-bit file, or None if there was none. It stops being
            updated once it exceeds `depth.MAX_14_BIT`, which shows that the set uses its range.
    """

    cut_off: int = 0
    deep_peak: int | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def check(self, file: ImageFile) -> None:
        """Check one file and update the totals. A damaged file does not raise an error here."""
        data = file.data
        if data.startswith(_JPEG):
            complete = data.endswith(_JPEG_END) or data.rfind(_JPEG_END) > data.rfind(_JPEG_SCAN)
            may_exceed_8_bits = False
        elif data.startswith(_PNG):
            complete, may_exceed_8_bits = data.rfind(b"IEND") > 0, data[_PNG_BIT_DEPTH] == b"\x10"
        else:
            complete, may_exceed_8_bits = True, not _ALWAYS_8_BITS.match(data)
        if not complete or (may_exceed_8_bits and (self.deep_peak or 0) <= depth.MAX_14_BIT):
            try:
                self._decode(file, only_high_bit_depth=complete)
            except BadInput:  # the error is reported when the file's shard decodes it
                with self._lock:
                    self.cut_off += not complete

    def fault_in_first_release(self) -> str | None:
        """Describe how release 0.1.0 would have mis-scored the files seen so far, if at all."""
        if self.cut_off:
            return "A file that is cut off was padded, and scored."
        if 0 < (self.deep_peak or 0) <= depth.MAX_14_BIT:
            return "16-bit files of a smaller range were scored as nearly black."
        return None

    def _decode(self, file: ImageFile, only_high_bit_depth: bool) -> None:
        with pillow_settings(), open_image(file) as image:
            if depth.is_high_bit_depth(image):
                self._raise_peak(0)  # which marks the set, even if the file then fails to decode
                self._raise_peak(to_rgb(file, image, None)[1].deep_peak or 0)
            elif not only_high_bit_depth:
                to_rgb(file, image, None)

    def _raise_peak(self, value: int) -> None:
        with self._lock:
            self.deep_peak = max(self.deep_peak or 0, value)
