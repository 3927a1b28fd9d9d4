"""Plans a set of existing images: hashes them, and cuts them into shards."""

import os
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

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


def is_live(source: Any) -> bool:
    """Whether a set must be read in the caller's process, because it is not files or one array."""
    return not (isinstance(source, str | os.PathLike) or _is_paths(source) or is_array(source))


def is_array(source: Any) -> bool:
    """Whether a set is one array or tensor, or a list of images that NumPy can stack into one."""
    if isinstance(source, list | tuple):
        shapes = {tuple(getattr(each, "shape", ())) for each in source}
        return len(shapes) == 1 and len(shapes.pop()) in (2, 3)
    return hasattr(source, "__array__") and hasattr(source, "dtype")


def _is_paths(source: Any) -> bool:
    is_list = isinstance(source, list | tuple) and len(source) > 0
    return is_list and all(isinstance(each, str | os.PathLike) for each in source)


def location_of(spec: FileSpec) -> str | None:
    """Return the path or URL of a set, or None if it is a list or is in memory."""
    return os.fspath(spec.source) if isinstance(spec.source, str | os.PathLike) else None


def read_options(spec: FileSpec) -> ReadOptions:
    """Return those of a set's options that say how to read it."""
    return ReadOptions(spec.column, spec.layout, spec.value_range, spec.exclude)


def plan_files(
    spec: FileSpec, shard_size: int | None, stager: InputStager, with_names: bool = False
) -> ImageSet:
    """List and hash a set's images, and cut them into shards whose ids depend on their bytes.

    `with_names` also stores each image's name and label, for a metric that reads them.
    """
    preparation = parse_preparation(spec.prepare) if spec.prepare else None
    found = stager.lifetime.enter_context(closing(_index(spec, stager)))
    label = printable(location_of(spec) or found.label)
    entries, size = _subsample(found, spec), shard_size or DEFAULT_SHARD_SIZE
    limits.check_shards(label, len(entries), size)
    stated, headers = _range_of_files(label, entries, spec.value_range), HeaderChecks()
    set_digest, contents = hash_shards(found, entries, size, headers, stager)
    if stated and headers.deep_peak is None and not is_remote(entries):
        depth.check_range_of_8_bits(label, stated)
        stated = None  # it has no effect on 8-bit files, so it must not change their ids

    def identity(digest: str, is_cut_off: bool) -> str:
        # Release 0.1.0 padded truncated files and stored their features. A shard with such a file
        # gets a new id, so that those features are never reused.
        optional = if_set("revision", decode.REVISION, 1) | if_set("cut_off", is_cut_off, False)
        optional |= if_set("value_range", stated)
        return make_id(digest, preparation, optional) if optional else make_id(digest, preparation)

    shards = [
        Shard(identity(content, is_cut_off), start, min(size, len(entries) - start), content)
        for start, (content, is_cut_off) in zip(range(0, len(entries), size), contents, strict=True)
    ]
    if with_names:
        shards = [_with_names(shard, entries, stager) for shard in shards]
    splits = split_folders(entry.member.name for entry in entries)
    note = f"The folders {', '.join(splits)} look like splits, and were scored together."
    images = ImageSet(
        id=identity(set_digest, bool(headers.cut_off)),
        label=label,
        kind="s3" if is_remote(entries) else "files",
        shards=tuple(shards),
        preparation=preparation,
        left_out=found.left_out,
        drawn_from=len(found.entries) if len(entries) < len(found.entries) else None,
        value_range=stated,
        mixed_sizes=spec.mixed_sizes,
        notes=(note,) if splits else (),
    )
    # These two steps mark the wrong scores that release 0.1.0 may have stored for the same files.
    reason = headers.fault_in_first_release()
    if reason and (headers.cut_off or stated != depth.FULL_RANGE):
        former_id = make_id(set_digest, preparation)  # the set's id in release 0.1.0
        supersede(stager.store, former_id, "refused", reason)
    if spec.column and found.left_out and entries[0].holder.options == ReadOptions():
        _supersede_if_column_ignored(spec, images, stager)
    if not stated:
        depth.check_uses_range(label, headers.deep_peak or 0)
    return images


def _with_names(shard: Shard, entries: Sequence[Entry], stager: InputStager) -> Shard:
    """Store a shard's names. They become part of its id, since its outputs can depend on them."""
    numbered = enumerate(entries[shard.start : shard.start + shard.count], shard.start)
    samples = tuple(
        Sample(index, join(holder.name, member.name), _folder_of(member.name))
        for index, (holder, member) in numbered
    )
    shard = replace(shard, id=make_id(shard.id, samples))
    documents.write_or_restore(stager.store, keys.sample_list(shard.id), SampleList(samples))
    return shard


def _folder_of(name: str) -> str | None:
    return PurePosixPath(printable(name)).parent.name or None


def _range_of_files(
    label: str, entries: Sequence[Entry], stated: tuple[float, float] | None
) -> tuple[float, float] | None:
    """Return the `stated` range if the decoder must apply it. Array readers apply it earlier."""
    kinds = {entry.holder.is_array for entry in entries} if stated else set()
    if len(kinds) > 1:
        raise BadInput(
            f"{label} holds both arrays and image files, and one --value-range cannot be right "
            "for both. Give a pattern that takes one kind, or save the arrays as uint8."
        )
    return stated if kinds == {False} else None


def _supersede_if_column_ignored(spec: FileSpec, images: ImageSet, stager: InputStager) -> None:
    """Supersede the scores that release 0.1.0 stored for a WebDataset read with --column.

    That release ignored the option, and scored every image of each sample.
    """
    store = stager.store
    if spec.exclude or store.exists(keys.inspected(images.id)):
        return
    everything = FileSpec(source=spec.source, column=EVERY_COLUMN)
    with suppress(BadInput), stager.nested(stager.allowed) as nested:
        found = nested.lifetime.enter_context(closing(_index(everything, nested)))
        if len(found.entries) > (images.drawn_from or images.count):
            entries = _subsample(found, spec)
            set_digest, _ = hash_shards(found, entries, DEFAULT_SHARD_SIZE, HeaderChecks(), nested)
            reason = "Every image of each sample was scored, such as its mask."
            supersede(store, make_id(set_digest, images.preparation), "misread", reason)
    documents.write(store, keys.inspected(images.id), "Its other columns have been looked at.")


def _index(spec: FileSpec, stager: InputStager) -> ImageIndex:
    options = read_options(spec)
    if (location := location_of(spec)) is not None:
        return index_images(location, options, stager.scratch, stager.allowed)
    if _is_paths(values := spec.source):
        return index_images([os.fspath(each) for each in values], options, stager.scratch)
    if is_live(values):
        raise BadInput(
            f"A {type(values).__name__} is not a set of images that can be uploaded or stored. "
            "Give paths or one array, or pass it to fidfleet.score, which reads it in place."
        )
    try:
        is_list = isinstance(values, list | tuple)
        array = np.stack([*map(_as_array, values)]) if is_list else _as_array(values)
    except (ValueError, TypeError, RuntimeError):
        array = np.empty(0, object)
    if array.dtype == object:
        raise BadInput(
            f"A {type(spec.source).__name__} is not a set of images. "
            "Give a path, or one array or tensor of images of equal size."
        )
    return index_array("array", array, options)


def _as_array(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):  # detects a tensor without importing torch
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values
    return np.asarray(values)


def _subsample(found: ImageIndex, spec: FileSpec) -> Sequence[Entry]:
    total = len(found.entries)
    if total < 2:
        others = f" ({found.left_out:,} other files were left out)" if found.left_out else ""
        raise BadInput(
            f"{found.label} has {'one image' if total else 'no images'}{others}, and a score "
            "needs at least two. Check the path."
        )
    if spec.count is None:
        return found.entries
    if spec.count > total:
        raise BadInput(
            f"{found.label} has {total:,} images, fewer than the {spec.count:,} asked for."
        )
    return [found.entries[i] for i in streams.subsample(spec.seed, total, spec.count)]
