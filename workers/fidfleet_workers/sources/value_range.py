"""Quantises floats to 8-bit pixels, and detects a wrongly assumed or stated value range."""

import numpy as np

from fidfleet_storage.errors import BadInput

DEFAULT_RANGE = (-1.0, 1.0)  # a generator's output range, unless one is stated
MIN_SAMPLES_TO_CHECK = 100  # samples needed to check a range; the reducer also checks the whole set
MAX_OVERSHOOT = 16  # a generator with larger values than this cannot be using the default range
_OVERSHOOT = 0.01


class WrongRange(BadInput):
    """Too many values lie far outside the range that was stated for them."""


def scale_and_offset(low: float, high: float) -> tuple[float, float]:
    """Return the `(scale, offset)` that maps values in `low..high` to 8-bit pixels.

    A pixel is `floor(x * scale + offset)`, computed in float32 and clamped to 0..255. For -1..1
    that is `127.5 * x + 128`.
    """
    scale = 255 / (high - low)
    return scale, 0.5 - low * scale


def to_pixels(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Quantise values in `low..high` to uint8 pixels, as `scale_and_offset` describes."""
    scale, offset = scale_and_offset(low, high)
    return (values.astype(np.float32) * scale + offset).clip(0, 255).astype(np.uint8)


def infer_range(low: float, high: float, is_float: bool) -> tuple[float, float] | None:
    """Return the range that values from `low` to `high` plainly use, or None if it is unclear."""
    if low >= 0 and high <= 255 and (not is_float or high > 32):
        return 0, 255
    if is_float and high <= 1 + _OVERSHOOT:
        if -1 - _OVERSHOOT <= low < -0.5:
            return -1, 1
        if -_OVERSHOOT <= low < 0.25 and high > 0.5:
            return 0, 1
    return None


def unclear_range(label: str, low: float, high: float) -> BadInput:
    """Build the error for a set whose values, from `low` to `high`, do not show their range."""
    return BadInput(
        f"{label} has values from {low:.4g} to {high:.4g}, which leaves its range "
        "unclear. State it with --value-range LOW,HIGH (or --reference-value-range), "
        "or save it as uint8."
    )


def check_not_too_wide(label: str, low: float, high: float) -> None:
    """Refuse a generator whose values are far too large for the assumed range of -1..1.

    `low` and `high` are the smallest and largest values seen. A decoder overshoots only slightly,
    so one sample is enough for this check.
    """
    if max(-low, high) > MAX_OVERSHOOT:
        raise _mismatch(label, low, high, "0,255")


def check_not_too_narrow(label: str, low: float, high: float) -> None:
    """Refuse a generator whose values look like 0..1 rather than the assumed -1..1.

    `low` and `high` must be the extremes of many samples, because a single bright image may have no
    dark pixel.
    """
    if low >= 0 or (low > -0.2 and high > 0.9) or (low > -0.5 and high > 1.05):  # with overshoot
        raise _mismatch(label, low, high, "0,1")


def _mismatch(label: str, low: float, high: float, likely: str) -> BadInput:
    return BadInput(
        f"{label} gave values from {low:.3g} to {high:.3g}, where -1 to 1 is assumed. State "
        f"the range: --value-range {likely}, or --value-range=-1,1 if that is right after all."
    )


def outlier_bounds(low: float, high: float) -> tuple[float, float]:
    """Return the bounds beyond which a value counts as far outside `low..high`.

    They are a tenth of the range's width past each end, which a decoder's overshoot rarely reaches.
    """
    return low - (high - low) / 10, high + (high - low) / 10


def check_mostly_inside(
    label: str, stated: tuple[float, float], below: float, above: float
) -> None:
    """Raise `WrongRange` if the values do not fit the `stated` range.

    `below` and `above` are the fractions of values beyond the two `outlier_bounds`. A poor model's
    samples overshoot both ends about equally, whereas a wrong range puts the excess at one end.
    """
    if below + above > 1 / 2 or abs(below - above) > 1 / 5:
        raise WrongRange(
            f"{below + above:.0%} of the values of {label} lie far outside the stated range of "
            f"{stated[0]:g} to {stated[1]:g}, and would be clamped. Give --value-range the range "
            "that they really have, or clamp them yourself."
        )
