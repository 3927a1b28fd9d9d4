"""Faults that show only in a whole set, and not in any one of its shards."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from fidfleet_storage.errors import BadInput, FidfleetError
from fidfleet_storage.records.result import Provenance
from fidfleet_storage.records.sets import ImageSet, Shard
from fidfleet_workers.sources import depth, value_range
from fidfleet_workers.sources.decode import open_image, pillow_settings
from fidfleet_workers.sources.inputs import Inputs

_NAMES_SHOWN = 10


def check_set(images: ImageSet, provenances: Sequence[Provenance], inputs: Inputs) -> None:
    """Given what was seen in each of its shards, in order."""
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
    if images.value_range and all(each.deep_peak is None for each in provenances):
        depth.check_range_of_8_bits(images.label, images.value_range)
    if not images.value_range:
        depth.check_uses_range(images.label, max(each.deep_peak or 0 for each in provenances))
    if not images.mixed_sizes and (odd := odd_sizes(resolutions(provenances))):
        shards = zip(images.shards, provenances, strict=True)
        holding = [shard for shard, each in shards if not odd.keys().isdisjoint(each.resolutions)]
        raise odd_files_error(images, odd, holding, inputs)


def resolutions(provenances: Sequence[Provenance]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for each in provenances:
        counts.update(each.resolutions)
    return counts


def far_outside(images: ImageSet, provenances: Sequence[Provenance]) -> tuple[float, float]:
    """The shares of a generator's values that were far below its stated range, and far above."""
    below = above = 0.0
    for shard, each in zip(images.shards, provenances, strict=True):
        if each.far_outside:
            below += each.far_outside[0] * shard.count / images.count
            above += each.far_outside[1] * shard.count / images.count
    return below, above


def odd_sizes(counts: Mapping[str, int]) -> dict[str, int]:
    """In a set of one size, the few images that could each hold two of the others."""
    total, usual = sum(counts.values()), max(counts, key=counts.__getitem__, default="")
    others = {size: count for size, count in counts.items() if size != usual}
    few = max(1, min(total // 10, 10), min(total // 100, 100))
    if "other" in counts or total < 5 or sum(others.values()) > few:
        return {}
    return {size: count for size, count in others.items() if _area(size) >= 2 * _area(usual)}


def odd_files_error(
    images: ImageSet, odd: Mapping[str, int], shards: Sequence[Shard], inputs: Inputs
) -> BadInput:
    """Reads the headers in `shards` again, since a shard's outputs hold no names."""
    found: list[str] = []
    with suppress(FidfleetError):  # the sizes alone will do
        for name in _files_of_size(images, odd, shards, inputs):
            found.append(name)
            if len(found) == min(_NAMES_SHOWN, sum(odd.values())):
                break
    more = ", and others" * (0 < len(found) < sum(odd.values()))
    return BadInput(
        f"Nearly all the images of {images.label} have one size, but not: {', '.join(found or odd)}"
        f"{more}. If those are contact sheets or plots, leave them out with --exclude PATTERN (or "
        "--reference-exclude; a named reference must be added anew). "
        "If they belong to the set, add --mixed-sizes."
    )


def _files_of_size(
    images: ImageSet, sizes: Mapping[str, int], shards: Sequence[Shard], inputs: Inputs
) -> Iterator[str]:
    for shard in shards:
        for file in inputs.images(images, shard):
            with pillow_settings(), open_image(file) as image:
                size = f"{image.width}x{image.height}"
            if size in sizes:
                yield f"{file.name} ({size})"


def _area(resolution: str) -> int:
    width, height = resolution.split("x")
    return int(width) * int(height)
