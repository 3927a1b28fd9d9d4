"""Scales a stream of images to 8 bits, by a value range that is stated or else inferred."""

import math
from collections.abc import Iterator

import torch

from fidfleet_storage.errors import BadInput
from fidfleet_workers.generators.sampling import as_pixels
from fidfleet_workers.live.items import Images
from fidfleet_workers.sources import value_range

_EIGHT_BITS = (0, 255)
_HELD_BYTES = 256 << 20
_DECODER_OVERSHOOT = 1.5  # images that are normalised by ImageNet's statistics go further


class Quantiser:
    """Turns one set's `Images` into uint8 RGB, on the device where they are.

    An unstated range is inferred from the first hundred images, which are held back until then, by
    the rule for arrays. Any later image that contradicts it is refused.

    Attributes:
        limits: The values that stand for black and for white, once they are known.
    """

    def __init__(self, label: str, stated: tuple[float, float] | None, is_generated: bool) -> None:
        """Start on the set `label`. If it `is_generated`, it may miss or overshoot -1 to 1."""
        self._label, self._stated, self._is_generated = label, stated, is_generated
        self.limits = stated
        self._held: list[Images] = []
        self._extremes, self._is_float = (math.inf, -math.inf), False
        self._count, self._outside = 0, (0.0, 0.0)

    @property
    def looks_like_0_to_1(self) -> bool:
        """Whether -1 to 1 was stated, and yet the values so far have no negative one."""
        return self._stated == value_range.DEFAULT_RANGE and 0 <= self._extremes[0] < math.inf

    def add(self, images: Images) -> Iterator[Images]:
        """Return the images that are ready. If it raises `BadInput`, nothing has been added."""
        if self._needs_scaling(images):
            self._check(images.values)
        if self.limits or not (self._held or self._needs_scaling(images)):
            return iter([self._scaled(images)])
        held = [*self._held, images._replace(values=images.values.clone())]
        is_enough = sum(len(each.values) for each in held) >= value_range.MIN_SAMPLES_TO_CHECK
        if is_enough or sum(each.values.nbytes for each in held) > _HELD_BYTES:
            return self._release(held)
        self._held = held
        return iter(())

    def flush(self) -> Iterator[Images]:
        """Return the images that are still held, and check a stated range against the whole set."""
        self._check_stated(self._count, self._outside)
        return self._release(self._held) if self._held else iter(())

    def _needs_scaling(self, images: Images) -> bool:
        # Only a range such as 0 to 1, for masks, can apply to uint8.
        return images.values.dtype != torch.uint8 or (self._stated or _EIGHT_BITS) != _EIGHT_BITS

    def _scaled(self, images: Images) -> Images:
        limits = self.limits if self._needs_scaling(images) else None
        return images._replace(values=as_pixels(images.values, limits))

    def _release(self, held: list[Images]) -> Iterator[Images]:
        self.limits = self._infer()
        if self.limits is None:
            raise value_range.unclear_range(self._label, *self._extremes)
        self._held = []
        return map(self._scaled, held)

    def _infer(self) -> tuple[float, float] | None:
        low, high = self._extremes
        found = value_range.infer_range(low, high, self._is_float)
        # Values from 0 to 1 that overshoot have a negative low end too, but not a symmetric one.
        is_centred = (
            -_DECODER_OVERSHOOT <= low <= -max(0.2, 0.75 * high) and high <= _DECODER_OVERSHOOT
        )
        if not found and self._is_generated and is_centred:
            return value_range.DEFAULT_RANGE
        return found

    def _still_fits(self, low: float, high: float) -> bool:
        """Whether the extremes of all images so far agree with the inferred range."""
        if self._is_generated and self.limits == value_range.DEFAULT_RANGE:
            return max(-low, high) <= value_range.MAX_OVERSHOOT
        return value_range.infer_range(low, high, self._is_float) == self.limits

    def _check(self, values: torch.Tensor) -> None:
        """Refuse values that do not fit the range, or else add them to the set's statistics."""
        is_float, values = values.is_floating_point(), values.float()
        low, high = torch.stack([*values.aminmax()]).tolist()
        if not math.isfinite(low + high):
            bad = self._count + int(values.isfinite().flatten(1).all(dim=1).int().argmin())
            raise BadInput(
                f"Image {bad} of {self._label} has NaN or infinite values. "
                "Check the model, or generate in float32."
            )
        extremes = min(low, self._extremes[0]), max(high, self._extremes[1])
        count, outside = self._count + len(values), self._outside
        if self._stated:
            lowest, highest = value_range.outlier_bounds(*self._stated)
            if low < lowest or high > highest:
                far = (
                    float(each.sum()) / values[0].numel()
                    for each in (values < lowest, values > highest)
                )
                outside = outside[0] + next(far), outside[1] + next(far)
            if count >= value_range.MIN_SAMPLES_TO_CHECK:
                self._check_stated(count, outside)
        elif self.limits and not self._still_fits(*extremes):
            raise value_range.unclear_range(self._label, *extremes)
        self._extremes, self._is_float = extremes, self._is_float or is_float
        self._count, self._outside = count, outside

    def _check_stated(self, count: int, outside: tuple[float, float]) -> None:
        if self._stated and count:
            below, above = (each / count for each in outside)
            value_range.check_mostly_inside(self._label, self._stated, below, above)
