"""Lists a store's shards and uploads with what keeps each, and deletes those that nothing keeps."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from fidfleet_storage.backends.store import Store
from fidfleet_storage.formats import keys
from fidfleet_storage.formats.layout import content_of
from fidfleet_storage.locks.lock import Lock
from fidfleet_storage.records.objects import Kept, Manifest, StoredObject, UploadHold
from fidfleet_storage.repositories.needs import Keeper, Needs, NeedsReader

STALLED_SECONDS = 86_400  # an upload that finishes no bundle for this long has been killed

Inventory = dict[StoredObject, frozenset[Keeper]]
"""The objects of shards and uploads, each with all that keeps it."""


def subject_of(key: str) -> Kept:
    """Return the shard or upload that a key under `SHARDS` or `BUNDLES` belongs to."""
    name = key.split("/")[2].partition(".")[0]
    return ("shard", name) if key.startswith(keys.SHARDS) else ("upload", name)


def take_inventory(
    reader: NeedsReader, needs: Needs, may_go: Callable[[StoredObject], bool], keep_live: bool
) -> Inventory:
    """List the objects of shards and uploads. Records that prove unreadable are added to `needs`.

    Args:
        reader: Has the store.
        needs: From `reader`.
        may_go: Whether to give up an object that nobody needs. If not, "recent jobs" keep it. A
            chunk follows the manifests that list it, and is asked about only if there are none.
        keep_live: Whether to keep the features of jobs that scored images from memory.
    """
    shards, bundles = list(reader.objects(keys.SHARDS)), list(reader.objects(keys.BUNDLES))
    by_keeper = dict(needs.by_keeper)
    if keep_live:
        by_keeper[Keeper("live jobs")] = set(_live_shards(needs, shards))
    keepers = defaultdict[Kept, set[Keeper]](set)
    for keeper, wanted in by_keeper.items():
        for kept in wanted:
            keepers[kept].add(keeper)

    def or_recent(found: StoredObject, known: Iterable[Keeper]) -> frozenset[Keeper]:
        return frozenset(known) or frozenset([] if may_go(found) else [Keeper("recent jobs")])

    def unreadable() -> frozenset[Keeper]:
        return frozenset([Keeper("unreadable records")] if needs.unreadable else [])

    inventory = {o: or_recent(o, keepers[subject_of(o.key)]) or unreadable() for o in shards}
    uploads = {o: or_recent(o, keepers[subject_of(o.key)]) for o in bundles}
    of_chunks = _keepers_of_chunks(reader, uploads, needs.unreadable)
    for chunk in reader.objects(keys.CHUNKS):
        uploads[chunk] = of_chunks[chunk.key] if chunk.key in of_chunks else or_recent(chunk, ())
    in_doubt = unreadable() | frozenset(_still_uploading(needs, bundles))
    return inventory | {found: known or in_doubt for found, known in uploads.items()}


def delete_all(store: Store, lock: Lock, objects: Sequence[StoredObject]) -> None:
    """Delete objects under gc's `lock`. Chunks go last, so that no manifest lists a missing one."""

    def delete(found: StoredObject) -> None:
        lock.check()  # if the lock expired, a new command may be using this object
        store.delete(found.key)

    with ThreadPoolExecutor(8) as pool:
        for is_chunk in (False, True):
            list(
                pool.map(delete, (o for o in objects if o.key.startswith(keys.CHUNKS) == is_chunk))
            )


def _live_shards(needs: Needs, stored: Iterable[StoredObject]) -> Iterator[Kept]:
    """Yield the shards of jobs with stored live features. Those are of no use without the rest."""
    present = {subject_of(each.key)[1] for each in stored}
    for job in needs.jobs.values():
        live = (
            s for each in (job.samples, job.reference) if each.kind == "live" for s in each.shards
        )
        if any(shard.id in present for shard in live):
            yield from (kept for kept in job.keeps() if kept[0] == "shard")


def _keepers_of_chunks(
    reader: NeedsReader, bundles: Inventory, unreadable: list[str]
) -> dict[str, frozenset[Keeper]]:
    """Return, by the key of each chunk that a manifest lists, what keeps those manifests."""
    manifests = {o.key: known for o, known in bundles.items() if content_of(o.key) is Manifest}
    records = reader.records((key for key in manifests if manifests[key]), unreadable)
    # A damaged manifest that nobody needs is no reason to keep anything.
    records |= reader.records((key for key in manifests if not manifests[key]), [])
    keepers = defaultdict[str, frozenset[Keeper]](frozenset)
    for key, manifest in records.items():
        for chunk in manifest.chunks:
            keepers[keys.chunk(chunk)] |= manifests[key]
    return keepers


def _still_uploading(needs: Needs, bundles: Iterable[StoredObject]) -> Iterator[Keeper]:
    """Yield the commands that are in the middle of an upload.

    They skip any chunk that the store has, and which ones is not known until the manifest is there.
    """
    finished = {each.key: each.modified for each in bundles}
    for found, hold in needs.holds.items():
        if isinstance(hold, UploadHold):
            times = [finished.get(keys.manifest(digest)) for digest in hold.uploads]
            progress = max([found.modified, *filter(None, times)])
            if None in times and time.time() - progress < STALLED_SECONDS:
                yield Keeper("command", found.key)
        elif hold.job is None:  # an earlier release does not say what it uploads
            yield Keeper("command", found.key)
