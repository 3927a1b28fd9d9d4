"""Plans a set of existing images: hashes them, and cuts them into shards."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from fidfleet.plan.desk import Desk
from fidfleet_storage import documents, keys
from fidfleet_storage.bundles import Files
from fidfleet_storage.digest import images_digest, make_id
from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.sets import ImageSet, Listing, Preparation, RemotePart, Shard
from fidfleet_workers.generators import streams
from fidfleet_workers.sources import limits
from fidfleet_workers.sources.catalogue import Catalogue, Entry, catalogue, catalogue_array
from fidfleet_workers.sources.container import ReadOptions
from fidfleet_workers.sources.names import printable

DEFAULT_SHARD_SIZE = 1000


@dataclass(frozen=True)
class FileSet:
    """A request for one set of existing images."""

    source: Any  # a path, a URL, an array or a tensor
    options: ReadOptions = field(default_factory=ReadOptions)
    preparation: Preparation | None = None
    count: int | None = None  # takes a seeded draw
    seed: int = 0

    @property
    def location(self) -> str | None:
        return os.fspath(self.source) if isinstance(self.source, str | os.PathLike) else None


def plan_files(wanted: FileSet, shard_size: int | None, desk: Desk) -> ImageSet:
    found = desk.lifetime.enter_context(closing(_catalogue(wanted, desk)))
    entries = _draw(found, wanted)
    size = shard_size or DEFAULT_SHARD_SIZE
    limits.check_shards(found.label, len(entries), size)
    remote = all(entry.holder.remote for entry in entries)
    shards, whole = [], hashlib.sha256()
    with desk.progress.stage(f"Reading {found.label}", len(entries)):
        for start in range(0, len(entries), size):
            part = entries[start : start + size]
            hashes = [_remote_hash(entry) for entry in part] if remote else _hashes(found, part)
            content = images_digest(hashes)
            if remote:
                _store_listing(desk, content, part)
            else:
                desk.local[content] = partial(_read_again, found, part, content)
            shards.append(Shard(make_id(content, wanted.preparation), start, len(part), content))
            whole.update(b"".join(hashes))
            desk.progress.advance_to(start + len(part))
    return ImageSet(
        id=make_id(whole.hexdigest(), wanted.preparation),
        label=printable(found.label),
        kind="s3" if remote else "files",
        shards=tuple(shards),
        preparation=wanted.preparation,
        left_out=found.left_out,
        drawn_from=len(found.entries) if len(entries) < len(found.entries) else None,
    )


def _catalogue(wanted: FileSet, desk: Desk) -> Catalogue:
    if wanted.location is not None:
        return catalogue(wanted.location, wanted.options, desk.scratch)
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
    return catalogue_array("array", array, wanted.options)


def _draw(found: Catalogue, wanted: FileSet) -> Sequence[Entry]:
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
    return [found.entries[i] for i in streams.draw(wanted.seed, total, wanted.count)]


def _hashes(found: Catalogue, entries: Sequence[Entry]) -> list[bytes]:
    return [hashlib.sha256(file.data).digest() for file in found.read(entries)]


def _read_again(found: Catalogue, entries: Sequence[Entry], content: str) -> Files:
    hashes = []
    for file in found.read(entries):
        hashes.append(hashlib.sha256(file.data).digest())
        yield file.name, [file.data]
    if images_digest(hashes) != content:
        raise BadInput(
            f"Images in {found.label} changed while it was being scored. "
            "Run the command again once they are complete."
        )


def _remote_hash(entry: Entry) -> bytes:
    return bytes.fromhex(make_id(entry.holder.remote, entry.holder.options, entry.member))


def _store_listing(desk: Desk, content: str, entries: Sequence[Entry]) -> None:
    parts = []
    for holder, run in groupby(entries, lambda entry: entry.holder):
        assert holder.remote
        remote, options = holder.remote, holder.options
        members = tuple(entry.member for entry in run)
        parts.append(
            RemotePart(
                remote.url,
                remote.etag,
                remote.size,
                members,
                options.column,
                options.layout,
                options.value_range,
            )
        )
    store, key = desk.workspace.patient_store, keys.listing(content)
    if not store.exists(key):
        documents.write(store, key, Listing(tuple(parts)))
