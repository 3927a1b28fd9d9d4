"""Keeps a request for exact float32 apart from a job that may use TF32.

"auto" and "float32" differ only by rounding, so they give a job the same id. The first to be
recorded under that id decides its precision.
"""

from contextlib import suppress
from dataclasses import replace

from fidfleet_storage.backends.store import Store
from fidfleet_storage.digest import make_id
from fidfleet_storage.errors import BadInput, Damaged, Missing
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.records.job import Job
from fidfleet_storage.records.result import Result
from fidfleet_storage.repositories.shard_lookup import unfinished


def settle_precision(job: Job, store: Store) -> Job:
    """Return the job that serves a request, given what the store has under its id.

    An exact job serves "auto" as it is. A request for "float32" gets an id of its own if the stored
    job may use TF32, and still shares whichever features are exact. So does a request for "auto",
    if the exact job would have to compute features that the store has in TF32.
    """
    recorded = _recorded_precision(job, store)
    if job.precision == "float32" and recorded == "auto":
        return replace(job, id=own_id(job.id, "float32"))
    if job.precision == "auto" and recorded == "float32":
        exact = replace(job, protocols=tuple(each.as_computed(False) for each in job.protocols))
        missing, work = unfinished(store, exact.work()), job.work()
        if unfinished(store, {shard: work[shard] for shard in missing}) == missing:
            return exact
        return replace(job, id=own_id(job.id, "auto"))
    return job


def own_id(shared_id: str, precision: str) -> str:
    """Return the id of a job or series, where one of the other precision has their shared id."""
    return make_id(shared_id, precision)[: len(shared_id)]


def check_recorded_precision(job: Job, store: Store) -> None:
    """Raise `BadInput` if another command has recorded the job differently since it was settled."""
    if (recorded := _recorded_precision(job, store)) != job.precision:
        raise BadInput(
            f"Job {job.id} has just been started elsewhere with --precision {recorded}. "
            "Run this command again."
        )


def _recorded_precision(job: Job, store: Store) -> str:
    """Return the precision of the stored job with this id, or the job's own if there is none."""
    with suppress(Missing, Damaged):
        return documents.read(store, keys.job(job.id), Job).precision
    # The record is about to be written anew, and must not call a result of TF32 exact.
    with suppress(Missing, Damaged):
        result = documents.read(store, keys.result(job.id), Result)
        protocols = result.protocol, *(each.protocol for each in result.other_protocols)
        if any(each.precision == "tf32" for each in protocols):
            return "auto"
    return job.precision
