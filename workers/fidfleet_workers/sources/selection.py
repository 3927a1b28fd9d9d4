"""Decides which of the files in a folder or an archive are the set's images."""

import re
from collections import defaultdict
from collections.abc import Sequence

from fidfleet_storage.errors import BadInput, unknown
from fidfleet_workers.sources import limits, names
from fidfleet_workers.sources.container import Contents, Member, ReadOptions, refuse_option

EVERY_COLUMN = "*"

_WORD_IN_ENDING = re.compile(r"[a-z][^.]*\..+")  # matches KEY.mask.png but not sample.0001.png
_MAX_COLUMNS = 8  # more endings than this are taken to be ordinary names with dots, not columns


def select_images(
    label: str, files: Sequence[Member], options: ReadOptions, is_tar: bool
) -> Contents:
    """Select the image files of a folder or an archive, sorted by name, and count the rest.

    `is_tar` says whether they come from a tar, where `KEY.jpg` and `KEY.png` are parts of one
    WebDataset sample. Elsewhere they are two samples.
    """
    images, excluded = [], []
    for file in files:
        if options.exclude and names.is_excluded(file.name, options.exclude):
            excluded.append(file.name)
        elif (role := names.role(file.name)) is names.Role.UNDECODABLE:
            raise BadInput(
                f"{label}/{file.name} is a kind of image that cannot be decoded here. "
                "Convert it to PNG, or leave it out with --exclude."
            )
        elif role is names.Role.IMAGE:
            limits.check_bytes(f"{label}/{file.name}", file.size, limits.MAX_IMAGE_BYTES)
            images.append(file)
    if images:
        refuse_option(label, "layout", options.layout, "holds image files")
        images = _one_image_per_sample(label, images, options.column, is_tar)
    limits.check_bytes(label, sum(image.size for image in images), limits.MAX_UNPACKED_BYTES)
    images.sort(key=lambda image: names.sort_key(image.name))
    return Contents(images, len(files) - len(images), ReadOptions(), excluded)


def _one_image_per_sample(
    label: str, images: list[Member], column: str | None, is_tar: bool
) -> list[Member]:
    """Keep the chosen `column` of each WebDataset sample, or refuse if a choice is needed.

    Files whose names agree up to the first dot are parts of one sample. The rest of the name, its
    ending, is the column.
    """
    if column == EVERY_COLUMN:
        return images
    if column is None and not is_tar and all(i.name.count(".") < 2 for i in images):
        return images  # in a folder, a.jpg beside a.png may well be two samples
    samples = defaultdict[str, dict[str, Member]](dict)
    for image in images:
        folder, _, file = image.name.rpartition("/")
        key, _, ending = file.partition(".")
        samples[f"{folder}/{key}".lstrip("/")][ending.lower()] = image
    if column is not None:
        return _take_column(label, samples, column.lower().lstrip(".").split(";"))
    endings = sorted({e for parts in samples.values() if len(parts) > 1 for e in parts})
    are_columns = any(map(_WORD_IN_ENDING.fullmatch, endings)) or (
        is_tar and any("." not in ending for ending in endings)
    )
    if are_columns and len(endings) <= _MAX_COLUMNS:
        raise BadInput(
            f"{label} holds several images for one sample: {', '.join(endings)}. Choose one with "
            f"--column (or --reference-column), or score them all with --column '{EVERY_COLUMN}'."
        )
    return images


def _take_column(
    label: str, samples: dict[str, dict[str, Member]], wanted: Sequence[str]
) -> list[Member]:
    """Take from each sample the file with the first of the `wanted` endings that it has."""
    endings = {ending for parts in samples.values() for ending in parts}
    if endings.isdisjoint(wanted):
        raise unknown(f"column of {label}", ";".join(wanted), sorted(endings)[:_MAX_COLUMNS])
    chosen = []
    for key, parts in samples.items():
        ending = next((each for each in wanted if each in parts), None)
        if ending is None:
            raise BadInput(
                f"The sample {key} of {label} has no {' or '.join(wanted)}, only "
                f"{', '.join(parts)}. List every acceptable ending, as in --column 'jpg;png'."
            )
        chosen.append(parts[ending])
    return chosen
