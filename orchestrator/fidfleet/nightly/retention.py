"""Applies a watch's `keep`: lets go of all but a few checkpoints, and frees their space.

A checkpoint that is let go keeps its point, its result and its samples' influences, which are all
that the history and a regression test read. A race also reads the best checkpoint's features.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from fidfleet.nightly.series import Series, best_of, series_ids
from fidfleet.results.residuals import save_fid_influence
from fidfleet_storage.digest import make_id
from fidfleet_storage.errors import BadInput
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.formats.layout import list_keys
from fidfleet_storage.locks.gc_holds import gc_lock
from fidfleet_storage.records.nightly import Point
from fidfleet_storage.records.objects import Kept, StoredObject
from fidfleet_storage.records.sets import Attachment
from fidfleet_storage.repositories.compaction import compact, find_scatters
from fidfleet_storage.repositories.inventory import (
    Inventory,
    delete_all,
    subject_of,
    take_inventory,
)
from fidfleet_storage.repositories.needs import Keeper, Needs, NeedsReader
from fidfleet_workers.sources.inputs import Inputs


@dataclass(frozen=True)
class Freed:
    """The `bytes` that a pass freed, and those `put_off` for a hold, open job or damaged record."""

    bytes: int = 0
    put_off: int = 0


def chosen(points: Sequence[Point], keep: int) -> set[str]:
    """Return the digests of the `keep` points that stay: the best, and then the last scored.

    A postponed point stays as well, since it is still to be measured.
    """
    settled = [point for point in points if point.job and not point.postponed]
    latest = sorted(settled, key=lambda point: point.time, reverse=True)
    ranked = dict.fromkeys(point.digest for point in (best_of(points), *latest) if point)
    return {*list(ranked)[:keep], *(point.digest for point in points if point.postponed)}


def apply_keep(current: Series, keep: int, inputs: Inputs) -> Freed:
    """Free the space of all but `keep` checkpoints, under the watch's lock.

    Each of the watch's earlier series keeps one, in case its settings come back.
    """
    store, watch, state = current.store, current.watch, []
    for series in (Series(store, watch, each) for each in series_ids(store, watch)):
        points = series.points()
        staying = chosen(points, keep if series == current else 1)
        state.append([series.id, sorted(staying), [point.job for point in points]])
        _release([point for point in points if point.digest not in staying], series, inputs)
    # Freeing reads the whole store's records, which a pass with nothing new should not pay for.
    prefix = f"{keys.SERIES}{watch}/tidied/"
    if store.exists(mark := f"{prefix}{make_id(state)}.json"):
        return Freed()
    for key in list_keys(store, prefix):
        store.delete(key)
    freed = _free(NeedsReader(store), watch)
    if not freed.put_off:
        documents.write(store, mark, "Nothing is left to free.")
    return freed


def _release(points: Sequence[Point], series: Series, inputs: Inputs) -> None:
    """Make just these points the released ones, each after its influences are safely stored."""
    for point in points:
        if point.fid and point.job:  # a forecast's job stores its own
            with suppress(BadInput):  # its features are lost already
                save_fid_influence(inputs, point.job)
    series.set_released({point.digest for point in points})


def _free(reader: NeedsReader, watch: str) -> Freed:
    """Delete what only the watch's released checkpoints need, and compact its other samples."""
    _survey(reader, watch)  # the slow reading is done before other commands have to wait
    with gc_lock(reader.store) as lock:
        needs, inventory, released = _survey(reader, watch)
        unneeded = [found for found, keepers in inventory.items() if not keepers]
        delete_all(reader.store, lock, unneeded)
    put_off = sum(
        found.size
        for found, keepers in inventory.items()
        if keepers and all(each.is_at_work or each.kind == "unreadable records" for each in keepers)
        if subject_of(found.key) in released or found.key.startswith(keys.CHUNKS)
    )
    kept = needs.by_keeper[Keeper("watch", watch)]
    jobs = [job for job in needs.jobs.values() if ("job", job.id) in kept]
    samples = {shard.id for job in jobs for shard in job.samples.shards}
    own = (found for found in inventory if subject_of(found.key)[1] in samples)
    scatters = find_scatters(reader.store, own, jobs)
    shrunk = compact(reader, scatters)
    put_off += sum(n for o, n in scatters.items() if any(k.is_at_work for k in inventory[o]))
    return Freed(sum(found.size for found in unneeded) + sum(shrunk.values()), put_off)


def _survey(reader: NeedsReader, watch: str) -> tuple[Needs, Inventory, set[Kept]]:
    """Take an inventory in which only the samples and weights of released checkpoints may go."""
    needs, released = reader.everything(recent_since=0), set[Kept]()  # anyone's job, however old
    for job in needs.released.get(watch, ()):
        released.update(("shard", shard.id) for shard in job.samples.shards)
        if (model := job.samples.generator) and isinstance(model.checkpoint, Attachment):
            released.add(("upload", model.checkpoint.sha256))

    def may_go(found: StoredObject) -> bool:
        return not found.key.startswith(keys.CHUNKS) and subject_of(found.key) in released

    return needs, take_inventory(reader, needs, may_go, keep_live=True), released
