"""Plans a set of existing images: hashes them, and cuts them into shards."""

import os
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fidfleet.plan.hashing import hash_shards, is_remote
from fidfleet.plan.stager import InputStager
from fidfleet.results.superseding import supersede
from fidfleet_storage.digest import if_set, make_id
from fidfleet_storage.errors import BadInput
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.records.sets import ImageSet, Preparation, Shard
from fidfleet_workers.generators import streams
from fidfleet_workers.sources import decode, depth, limits
from fidfleet_workers.sources.container import ReadOptions
from fidfleet_workers.sources.header_checks import HeaderChecks
from fidfleet_workers.sources.index import Entry, ImageIndex, index_array, index_images
from fidfleet_workers.sources.names import printable
from fidfleet_workers.sources.selection import EVERY_COLUMN
from fidfleet_workers.sources.splits import split_folders

DEFAULT_SHARD_SIZE = 1000


@dataclass(frozen=True)
class FileSet:
    """A request for one set of existing images."""

    source: Any  # a path, a URL, an array or a tensor
    options: ReadOptions = field(default_factory=ReadOptions)
    preparation: Preparation | None = None
    count: int | None = None  # takes a seeded draw
    seed: int = 0
    mixed_sizes: bool = False

    @property
    def location(self) -> str | None:
        return os.fspath(self.source) if isinstance(self.source, str | os.PathLike) else None


def plan_files(wanted: FileSet, shard_size: int | None, stager: InputStager) -> ImageSet:
    found = stager.lifetime.enter_context(closing(_index(wanted, stager)))
    label = printable(wanted.location or found.label)
    entries, size = _draw(found, wanted), shard_size or DEFAULT_SHARD_SIZE
    limits.check_shards(label, len(entries), size)
    stated, screening = _range_of_files(label, entries, wanted.options), HeaderChecks()
    whole, contents = hash_shards(found, entries, size, screening, stager)
    if stated and screening.deep_peak is None and not is_remote(entries):
        depth.check_range_of_8_bits(label, stated)
        stated = None

    def identity(digest: str, is_cut_off: bool) -> str:
        # Release 0.1.0 may have stored features of such a file, padded. They must not be used.
        further = if_set("revision", decode.REVISION, 1) | if_set("cut_off", is_cut_off, False)
        further |= if_set("value_range", stated)
        return make_id(digest, wanted.preparation, *[further] * bool(further))

    shards = [
        Shard(identity(content, is_cut_off), start, min(size, len(entries) - start), content)
        for start, (content, is_cut_off) in zip(range(0, len(entries), size), contents, strict=True)
    ]
    splits = split_folders(entry.member.name for entry in entries)
    images = ImageSet(
        id=identity(whole, bool(screening.cut_off)),
        label=label,
        kind="s3" if is_remote(entries) else "files",
        shards=tuple(shards),
        preparation=wanted.preparation,
        left_out=found.left_out,
        drawn_from=len(found.entries) if len(entries) < len(found.entries) else None,
        value_range=stated,
        mixed_sizes=wanted.mixed_sizes,
        notes=(f"The folders {', '.join(splits)} look like splits, and were scored together.",)
        * bool(splits),
    )
    if (reason := screening.fault_in_first_release()) and (
        screening.cut_off or stated != depth.FULL_RANGE
    ):
        former_id = make_id(whole, wanted.preparation)  # as release 0.1.0 called the same files
        supersede(stager.workspace.retrying_store, former_id, "refused", reason)
    if wanted.options.column and found.left_out and entries[0].holder.options == ReadOptions():
        _supersede_unchosen(wanted, images, stager)
    if not stated:
        depth.check_uses_range(label, screening.deep_peak or 0)
    return images


def _range_of_files(
    label: str, entries: Sequence[Entry], options: ReadOptions
) -> tuple[float, float] | None:
    """The stated range, if decoding is to apply it. An array applies its own as it is read."""
    kinds = {entry.holder.is_array for entry in entries} if options.value_range else set()
    if len(kinds) > 1:
        raise BadInput(
            f"{label} holds both arrays and image files, and one --value-range cannot be right "
            "for both. Give a pattern that takes one kind, or save the arrays as uint8."
        )
    return options.value_range if kinds == {False} else None


def _supersede_unchosen(wanted: FileSet, images: ImageSet, stager: InputStager) -> None:
    """Release 0.1.0 scored every image of a WebDataset's samples, whatever --column said."""
    store = stager.workspace.retrying_store
    if wanted.options.exclude or store.exists(keys.inspected(images.id)):
        return
    everything = replace(wanted, options=ReadOptions(EVERY_COLUMN))
    with suppress(BadInput), stager.aside(stager.allowed) as own:
        found = own.lifetime.enter_context(closing(_index(everything, own)))
        if len(found.entries) > (images.drawn_from or images.count):
            whole, _ = hash_shards(
                found, _draw(found, wanted), DEFAULT_SHARD_SIZE, HeaderChecks(), own
            )
            reason = "Every image of each sample was scored, such as its mask."
            supersede(store, make_id(whole, wanted.preparation), "misread", reason)
    documents.write(store, keys.inspected(images.id), "Its other columns have been looked at.")


def _index(wanted: FileSet, stager: InputStager) -> ImageIndex:
    if wanted.location is not None:
        return index_images(wanted.location, wanted.options, stager.scratch, stager.allowed)
    values = wanted.source
    try:
        if hasattr(values, "detach"):  # a tensor, known without importing torch
            values = values.detach().cpu()
            values = values.float() if values.is_floating_point() else values
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError):
        array = np.empty(0, object)
    if array.dtype == object:
        raise BadInput(
            f"A {type(wanted.source).__name__} is not a set of images. "
            "Give a path, or one array or tensor of images of equal size."
        )
    return index_array("array", array, wanted.options)


def _draw(found: ImageIndex, wanted: FileSet) -> Sequence[Entry]:
    total = len(found.entries)
    if total < 2:
        others = f" ({found.left_out:,} other files were left out)" if found.left_out else ""
        raise BadInput(
            f"{found.label} has {'one image' if total else 'no images'}{others}, and a score "
            "needs at least two. Check the path."
        )
    if wanted.count is None:
        return found.entries
    if wanted.count > total:
        raise BadInput(
            f"{found.label} has {total:,} images, fewer than the {wanted.count:,} asked for."
        )
    return [found.entries[i] for i in streams.subsample(wanted.seed, total, wanted.count)]
