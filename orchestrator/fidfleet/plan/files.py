"""Plans a set of existing images: hashes them, and cuts them into shards."""

import os
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import PurePosixPath

import numpy as np

from fidfleet.config.specs import FileSpec
from fidfleet.plan.hashing import hash_shards, is_remote
from fidfleet.plan.stager import InputStager
from fidfleet.results.superseding import supersede
from fidfleet_storage.digest import if_set, make_id
from fidfleet_storage.errors import BadInput
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.records.sets import ImageSet, Sample, SampleList, Shard
from fidfleet_workers.generators import streams
from fidfleet_workers.sources import decode, depth, limits
from fidfleet_workers.sources.container import ReadOptions
from fidfleet_workers.sources.header_checks import HeaderChecks
from fidfleet_workers.sources.index import Entry, ImageIndex, index_array, index_images
from fidfleet_workers.sources.names import join, printable
from fidfleet_workers.sources.preparation import parse_preparation
from fidfleet_workers.sources.selection import EVERY_COLUMN
from fidfleet_workers.sources.splits import split_folders

DEFAULT_SHARD_SIZE = 1000


def location_of(spec: FileSpec) -> str | None:
    """The path or URL of a set, or None if it is an array in memory."""
    return os.fspath(spec.source) if isinstance(spec.source, str | os.PathLike) else None


def plan_files(
    wanted: FileSpec, shard_size: int | None, stager: InputStager, with_names: bool = False
) -> ImageSet:
    """List and hash a set's images, and cut them into shards whose ids follow from their bytes.

    `with_names` also stores each image's name and label, for a metric that reads them.
    """
    preparation = parse_preparation(wanted.prepare) if wanted.prepare else None
    found = stager.lifetime.enter_context(closing(_index(wanted, stager)))
    label = printable(location_of(wanted) or found.label)
    entries, size = _subsample(found, wanted), shard_size or DEFAULT_SHARD_SIZE
    limits.check_shards(label, len(entries), size)
    stated, headers = _range_of_files(label, entries, wanted.value_range), HeaderChecks()
    whole, contents = hash_shards(found, entries, size, headers, stager)
    if stated and headers.deep_peak is None and not is_remote(entries):
        depth.check_range_of_8_bits(label, stated)
        stated = None

    def identity(digest: str, is_cut_off: bool) -> str:
        # Release 0.1.0 may have stored features of such a file, padded. They must not be used.
        further = if_set("revision", decode.REVISION, 1) | if_set("cut_off", is_cut_off, False)
        further |= if_set("value_range", stated)
        return make_id(digest, preparation, *[further] * bool(further))

    shards = [
        Shard(identity(content, is_cut_off), start, min(size, len(entries) - start), content)
        for start, (content, is_cut_off) in zip(range(0, len(entries), size), contents, strict=True)
    ]
    if with_names:
        shards = [_with_names(shard, entries, stager) for shard in shards]
    splits = split_folders(entry.member.name for entry in entries)
    images = ImageSet(
        id=identity(whole, bool(headers.cut_off)),
        label=label,
        kind="s3" if is_remote(entries) else "files",
        shards=tuple(shards),
        preparation=preparation,
        left_out=found.left_out,
        drawn_from=len(found.entries) if len(entries) < len(found.entries) else None,
        value_range=stated,
        mixed_sizes=wanted.mixed_sizes,
        notes=(f"The folders {', '.join(splits)} look like splits, and were scored together.",)
        * bool(splits),
    )
    if (reason := headers.fault_in_first_release()) and (
        headers.cut_off or stated != depth.FULL_RANGE
    ):
        former_id = make_id(whole, preparation)  # as release 0.1.0 called the same files
        supersede(stager.store, former_id, "refused", reason)
    if wanted.column and found.left_out and entries[0].holder.options == ReadOptions():
        _supersede_unchosen(wanted, images, stager)
    if not stated:
        depth.check_uses_range(label, headers.deep_peak or 0)
    return images


def _with_names(shard: Shard, entries: Sequence[Entry], stager: InputStager) -> Shard:
    """Store a shard's names. They become part of its id, since its outputs can depend on them."""
    samples = tuple(
        Sample(index, join(holder.name, member.name), _folder_of(member.name))
        for index, (holder, member) in enumerate(
            entries[shard.start : shard.start + shard.count], shard.start
        )
    )
    shard = replace(shard, id=make_id(shard.id, samples))
    documents.write_or_restore(stager.store, keys.sample_list(shard.id), SampleList(samples))
    return shard


def _folder_of(name: str) -> str | None:
    return PurePosixPath(printable(name)).parent.name or None


def _range_of_files(
    label: str, entries: Sequence[Entry], stated: tuple[float, float] | None
) -> tuple[float, float] | None:
    """The stated range, if decoding is to apply it. An array applies its own as it is read."""
    kinds = {entry.holder.is_array for entry in entries} if stated else set()
    if len(kinds) > 1:
        raise BadInput(
            f"{label} holds both arrays and image files, and one --value-range cannot be right "
            "for both. Give a pattern that takes one kind, or save the arrays as uint8."
        )
    return stated if kinds == {False} else None


def _supersede_unchosen(wanted: FileSpec, images: ImageSet, stager: InputStager) -> None:
    """Release 0.1.0 scored every image of a WebDataset's samples, whatever --column said."""
    store = stager.store
    if wanted.exclude or store.exists(keys.inspected(images.id)):
        return
    everything = FileSpec(source=wanted.source, column=EVERY_COLUMN)
    with suppress(BadInput), stager.nested(stager.allowed) as own:
        found = own.lifetime.enter_context(closing(_index(everything, own)))
        if len(found.entries) > (images.drawn_from or images.count):
            whole, _ = hash_shards(
                found, _subsample(found, wanted), DEFAULT_SHARD_SIZE, HeaderChecks(), own
            )
            reason = "Every image of each sample was scored, such as its mask."
            supersede(store, make_id(whole, images.preparation), "misread", reason)
    documents.write(store, keys.inspected(images.id), "Its other columns have been looked at.")


def _index(wanted: FileSpec, stager: InputStager) -> ImageIndex:
    options = ReadOptions(wanted.column, wanted.layout, wanted.value_range, wanted.exclude)
    if (location := location_of(wanted)) is not None:
        return index_images(location, options, stager.scratch, stager.allowed)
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
    return index_array("array", array, options)


def _subsample(found: ImageIndex, wanted: FileSpec) -> Sequence[Entry]:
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
