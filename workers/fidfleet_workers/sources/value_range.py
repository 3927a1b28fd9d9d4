"""How floats become 8-bit pixels, and how a wrongly assumed range is recognised."""

from fidfleet_storage.errors import BadInput

ASSUMED = (-1.0, 1.0)
ENOUGH_TO_JUDGE = 100  # samples; the reducer judges the range of a whole set as well


class WrongRange(BadInput):
    """Most values are not in the range that was stated for them."""


def quantiser(low: float, high: float) -> tuple[float, float]:
    """A pixel is `floor(x * scale + offset)` in float32, clamped; for -1..1, 127.5x + 128."""
    scale = 255 / (high - low)
    return scale, 0.5 - low * scale


def check_not_too_wide(label: str, low: float, high: float) -> None:
    """A decoder overshoots by a little. One sample is enough to show far more than that."""
    if max(-low, high) > 16:
        raise _mismatch(label, low, high, "0,255")


def check_not_too_narrow(label: str, low: float, high: float) -> None:
    """One bright image may have no dark pixel, so give this the extremes of many."""
    if low >= 0 or (low > -0.2 and high > 0.9):
        raise _mismatch(label, low, high, "0,1")


def _mismatch(label: str, low: float, high: float, likely: str) -> BadInput:
    return BadInput(
        f"{label} gave values from {low:.3g} to {high:.3g}, where -1 to 1 is assumed. State "
        f"the range: --value-range {likely}, or --value-range=-1,1 if that is right after all."
    )


def far_limits(low: float, high: float) -> tuple[float, float]:
    """Past these a value is far outside the range. A decoder's overshoot rarely gets there."""
    return low - (high - low) / 10, high + (high - low) / 10


def check_mostly_inside(
    label: str, stated: tuple[float, float], below: float, above: float
) -> None:
    """Given the shares of values that are far below a stated range, and far above it.

    The samples of a poor model spill over both ends. Under a wrong range they pile up at one.
    """
    if below + above > 1 / 2 or abs(below - above) > 1 / 5:
        raise WrongRange(
            f"{below + above:.0%} of the values of {label} lie far outside the stated range of "
            f"{stated[0]:g} to {stated[1]:g}, and would be clamped. Give --value-range the range "
            "that they really have, or clamp them yourself."
        )
