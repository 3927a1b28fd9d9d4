"""A quick look at each image file while its set is hashed. It decodes only the doubtful ones."""

import re
from dataclasses import dataclass

from fidfleet_storage.errors import BadInput
from fidfleet_workers.sources import depth
from fidfleet_workers.sources.container import ImageFile
from fidfleet_workers.sources.decode import open_image, pillow_settings, to_rgb

_JPEG, _JPEG_SCAN, _JPEG_END = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"
_PNG, _PNG_BIT_DEPTH = b"\x89PNG", slice(24, 25)
_ALWAYS_8_BITS = re.compile(rb"P6\s+\d+\s+\d+\s+255\s|RIFF|GIF8|BM")  # P6 is an array's row


@dataclass
class HeaderChecks:
    """What has been found in the files of one set so far."""

    cut_off: int = 0  # files that end too soon
    deep_peak: int | None = None  # the largest value in any 16-bit file, until a large one is seen

    def look_at(self, file: ImageFile) -> None:
        data = file.data
        if data.startswith(_JPEG):
            ends_well = data.endswith(_JPEG_END) or data.rfind(_JPEG_END) > data.rfind(_JPEG_SCAN)
            may_be_deep = False
        elif data.startswith(_PNG):
            ends_well, may_be_deep = data.rfind(b"IEND") > 0, data[_PNG_BIT_DEPTH] == b"\x10"
        else:
            ends_well, may_be_deep = True, not _ALWAYS_8_BITS.match(data)
        if not ends_well or (may_be_deep and (self.deep_peak or 0) <= depth.SMALL_PEAK):
            try:
                self._decode(file, only_if_deep=ends_well)
            except BadInput:  # its shard will say why
                self.cut_off += not ends_well

    def fault_in_first_release(self) -> str | None:
        """What release 0.1.0 would have got wrong in the files seen so far."""
        if self.cut_off:
            return "A file that is cut off was padded, and scored."
        if 0 < (self.deep_peak or 0) <= depth.SMALL_PEAK:
            return "16-bit files of a smaller range were scored as nearly black."
        return None

    def _decode(self, file: ImageFile, only_if_deep: bool) -> None:
        with pillow_settings(), open_image(file) as image:
            is_deep = depth.is_deep(image)
            if is_deep:
                self.deep_peak = self.deep_peak or 0
            if is_deep or not only_if_deep:
                peak = to_rgb(file, image, None)[1].deep_peak
                self.deep_peak = max(self.deep_peak or 0, peak) if peak else self.deep_peak
