"""Checks for faults that show only in a whole set, and not in any one of its shards."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice

from fidfleet_storage.errors import BadInput, FidfleetError
from fidfleet_storage.records.result import Provenance
from fidfleet_storage.records.sets import ImageSet, Shard
from fidfleet_workers.sources import depth, value_range
from fidfleet_workers.sources.decode import open_image, pillow_settings
from fidfleet_workers.sources.inputs import Inputs

_NAMES_SHOWN = 10


def check_set(images: ImageSet, provenances: Sequence[Provenance], inputs: Inputs) -> None:
    """Raise `BadInput` if a set has the wrong pixel range, or a few outsized images.

    `provenances` has one entry for each of the set's shards, in order.
    """
    if images.statistics:
        return
    if generator := images.generator:
        ranges = [each.float_range for each in provenances if each.float_range]
        if ranges and not generator.value_range:
            lows, highs = zip(*ranges, strict=True)
            value_range.check_not_too_narrow(generator.name, min(lows), max(highs))
        if generator.value_range:
            value_range.check_mostly_inside(
                generator.name, generator.value_range, *far_outside(images, provenances)
            )
        return
    if not images.value_range:
        depth.check_uses_range(images.label, max(each.deep_peak or 0 for each in provenances))
    elif all(each.deep_peak is None for each in provenances):
        depth.check_range_of_8_bits(images.label, images.value_range)
    if not images.mixed_sizes and (odd := odd_sizes(resolutions(provenances))):
        shards = zip(images.shards, provenances, strict=True)
        affected = [shard for shard, each in shards if not odd.keys().isdisjoint(each.resolutions)]
        raise odd_files_error(images, odd, affected, inputs)


def resolutions(provenances: Sequence[Provenance]) -> Counter[str]:
    """Count the images of each "WIDTHxHEIGHT" over the given shards."""
    counts: Counter[str] = Counter()
    for each in provenances:
        counts.update(each.resolutions)
    return counts


def far_outside(images: ImageSet, provenances: Sequence[Provenance]) -> tuple[float, float]:
    """Return the shares of a generator's values far below, and far above, its stated range."""
    below = above = 0.0
    for shard, each in zip(images.shards, provenances, strict=True):
        if each.far_outside:
            below += each.far_outside[0] * shard.count / images.count
            above += each.far_outside[1] * shard.count / images.count
    return below, above


def odd_sizes(counts: Mapping[str, int]) -> dict[str, int]:
    """Find the outsized images, such as contact sheets, in a set that otherwise has one size.

    `counts` and the result both map "WIDTHxHEIGHT" to a number of images. An image is outsized if
    it has at least twice the usual area. The result is empty if the set really has mixed sizes.
    """
    total, usual = sum(counts.values()), max(counts, key=counts.__getitem__, default="")
    others = {size: count for size, count in counts.items() if size != usual}
    max_outliers = max(1, min(total // 10, 10), min(total // 100, 100))
    if "other" in counts or total < 5 or sum(others.values()) > max_outliers:
        return {}
    return {size: count for size, count in others.items() if _area(size) >= 2 * _area(usual)}


def odd_files_error(
    images: ImageSet, odd: Mapping[str, int], shards: Sequence[Shard], inputs: Inputs
) -> BadInput:
    """Build the error that names a set's outsized files, whose sizes `odd_sizes` gave as `odd`.

    It reads the image headers in `shards` again, because a shard's outputs hold no file names.
    """
    found, total = list[str](), sum(odd.values())
    with suppress(FidfleetError):  # if the files cannot be read, the message lists just the sizes
        for name in islice(_files_of_size(images, odd, shards, inputs), min(_NAMES_SHOWN, total)):
            found.append(name)
    more = ", and others" if 0 < len(found) < total else ""
    return BadInput(
        f"Nearly all the images of {images.label} have one size, but not: {', '.join(found or odd)}"
        f"{more}. If those are contact sheets or plots, leave them out with --exclude PATTERN (or "
        "--reference-exclude; a named reference must be added anew). "
        "If they belong to the set, add --mixed-sizes."
    )


def _files_of_size(
    images: ImageSet, sizes: Mapping[str, int], shards: Sequence[Shard], inputs: Inputs
) -> Iterator[str]:
    for shard in (each for each in shards if each.content):  # a live set has no files
        for file in inputs.images(images, shard):
            with pillow_settings(), open_image(file) as image:
                size = f"{image.width}x{image.height}"
            if size in sizes:
                yield f"{file.name} ({size})"


def _area(resolution: str) -> int:
    width, height = resolution.split("x")
    return int(width) * int(height)
