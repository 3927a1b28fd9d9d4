"""Hashes a set's images shard by shard. A shard's digest is the key for reading it later."""

import time
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby

from fidfleet.plan.stager import InputStager
from fidfleet_storage.digest import images_digest, make_id
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.prefetch import prefetch_map
from fidfleet_storage.records.sets import Listing, RemotePart
from fidfleet_workers.runtime.cpus import usable_cpus
from fidfleet_workers.sources.header_checks import HeaderChecks
from fidfleet_workers.sources.index import Entry, ImageIndex
from fidfleet_workers.sources.local_shard import LocalShard


@dataclass(frozen=True)
class HashedShard:
    """The outcome of hashing one shard.

    Attributes:
        content: Its digest.
        hashes: The hashes of its images, joined.
        is_cut_off: Whether it has a truncated file.
        seconds: How long it took.
    """

    content: str
    hashes: bytes
    is_cut_off: bool
    seconds: float


def hash_shards(
    found: ImageIndex,
    entries: Sequence[Entry],
    size: int,
    headers: HeaderChecks,
    stager: InputStager,
    hold: bool = False,
    skip: int = 0,
) -> Generator[HashedShard]:
    """Hash a set's images, and register each shard so that its images can be read later.

    Local files are hashed by their bytes. Objects on S3 are hashed by their URL and ETag, unread.

    Args:
        found: The index of the whole set.
        entries: The images to use from it, in order.
        size: The number of images in a shard.
        headers: Accumulates the results of checking each local file.
        stager: Is told how to read each local shard.
        hold: Keep each shard's files in memory until the next is asked for, so that computing it
            reads nothing again. The next shard is read in the meantime.
        skip: The number of shards that have been hashed already.
    """
    remote, threads = is_remote(entries), usable_cpus()

    def hash_one(start: int) -> tuple[HashedShard, LocalShard | None]:
        part, cut_off, local = entries[start : start + size], headers.cut_off, None
        began = time.monotonic()
        if remote:
            hashes = list(map(_remote_hash, part))
            _store_listing(stager, images_digest(hashes), part)
        else:
            local = LocalShard(found, part, threads)
            hashes = local.hash(reader, headers, hold)
        is_cut_off, seconds = headers.cut_off > cut_off, time.monotonic() - began
        return HashedShard(images_digest(hashes), b"".join(hashes), is_cut_off, seconds), local

    starts = range(skip * size, len(entries), size)
    shards = prefetch_map(hash_one, starts, 1) if hold else (hash_one(each) for each in starts)
    with closing(found.another_reader()) as reader, closing(shards):
        for hashed, local in shards:
            if local:
                stager.local[hashed.content] = local
            yield hashed
            if local:
                local.release()


def is_remote(entries: Sequence[Entry]) -> bool:
    """Whether all the images are on S3, where workers can read them directly."""
    return all(entry.holder.remote for entry in entries)


def _remote_hash(entry: Entry) -> bytes:
    return bytes.fromhex(make_id(entry.holder.remote, entry.holder.options, entry.member))


def _store_listing(stager: InputStager, content: str, entries: Sequence[Entry]) -> None:
    """Store where on S3 the images of the shard with the digest `content` are."""
    parts = []
    for holder, run in groupby(entries, lambda entry: entry.holder):
        assert holder.remote
        remote, options = holder.remote, holder.options
        members = tuple(entry.member for entry in run)
        read_options = options.column, options.layout, options.value_range
        parts.append(RemotePart(remote.url, remote.etag, remote.size, members, *read_options))
    documents.write_or_restore(stager.store, keys.listing(content), Listing(tuple(parts)))
