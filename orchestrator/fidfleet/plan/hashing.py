"""Hashes a set's images shard by shard. A shard's digest is the key for reading it later."""

import hashlib
from collections.abc import Sequence
from functools import partial
from itertools import groupby

from fidfleet.plan.stager import InputStager
from fidfleet_storage.blobs.bundles import Files
from fidfleet_storage.digest import images_digest, make_id
from fidfleet_storage.errors import BadInput
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.records.sets import Listing, RemotePart
from fidfleet_workers.sources.header_checks import HeaderChecks
from fidfleet_workers.sources.index import Entry, ImageIndex


def hash_shards(
    found: ImageIndex,
    entries: Sequence[Entry],
    size: int,
    headers: HeaderChecks,
    stager: InputStager,
) -> tuple[str, list[tuple[str, bool]]]:
    """Hash a set's images, and register each shard so that its images can be read later.

    Local files are hashed by their bytes. Objects on S3 are hashed by their URL and ETag, unread.

    Args:
        found: The index of the whole set.
        entries: The images to use from it, in order.
        size: The number of images in a shard.
        headers: Accumulates the results of checking each local file.
        stager: Is told how to read each local shard.

    Returns:
        The digest of the whole set, and for each shard its digest and whether it has a truncated
        file.
    """
    remote, whole, contents = is_remote(entries), hashlib.sha256(), []
    with stager.progress.stage(f"Reading {found.label}", len(entries)):
        for start in range(0, len(entries), size):
            part, cut_off = entries[start : start + size], headers.cut_off
            hashes = list(map(_remote_hash, part)) if remote else _hashes(found, part, headers)
            content = images_digest(hashes)
            if remote:
                _store_listing(stager, content, part)
            else:
                stager.local[content] = partial(_read_again, found, part, content)
            contents.append((content, headers.cut_off > cut_off))
            whole.update(b"".join(hashes))
            stager.progress.advance_to(start + len(part))
    return whole.hexdigest(), contents


def is_remote(entries: Sequence[Entry]) -> bool:
    """Whether all the images are on S3, where workers can read them directly."""
    return all(entry.holder.remote for entry in entries)


def _hashes(found: ImageIndex, entries: Sequence[Entry], headers: HeaderChecks) -> list[bytes]:
    hashes = []
    for file in found.read(entries):
        hashes.append(hashlib.sha256(file.data).digest())
        headers.check(file)
    return hashes


def _read_again(found: ImageIndex, entries: Sequence[Entry], content: str) -> Files:
    """Yield a shard's files, and then raise `BadInput` if they have changed since hashing."""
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
