"""Decides what a job may take from the store, and what it must compute."""

from fidfleet.plan.stager import InputStager
from fidfleet.results.stored import retire_result, stored_result
from fidfleet.results.superseding import supersede, uses_first_release
from fidfleet.run.rechecking import check_stored_reference, recheck
from fidfleet_storage.backends.store import Store
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.formats.layout import list_keys
from fidfleet_storage.records.job import Job
from fidfleet_storage.records.result import Result
from fidfleet_storage.records.sets import ImageSet
from fidfleet_storage.repositories.factors import factor_keys
from fidfleet_storage.repositories.outputs import stored_outputs
from fidfleet_storage.repositories.repair import fault_of
from fidfleet_storage.repositories.shard_lookup import SMALL_JOB, unfinished


def prepare_reuse(job: Job, stager: InputStager) -> tuple[Result | None, list[str]]:
    """Return the job's reusable result, if any, and the ids of the shards that may be missing.

    It first takes a gc hold, so that what it finds is not deleted before the command ends.
    A job with a result may still lack shards, after garbage collection or damage, and running it
    again restores them. A damaged or superseded result is moved aside. Raises `BadInput` if the
    store holds a result of release 0.1.0 for a request that is now refused.
    """
    stager.hold(job)
    store = stager.store
    result_key, pictures_key = keys.result(job.id), keys.report_images(job.id)
    for key in (result_key, pictures_key) if job.is_for_board else (result_key,):
        if (found := fault_of(store, key)) and found.state != "unsupported":
            stager.progress.note(f"{key} is damaged. It is set aside, and computed again.")
            documents.set_aside(store, key)
    result, usable = stored_result(store, job.id), None
    check_stored_reference(job.reference, stager)
    if result is None or uses_first_release(result):
        result = recheck(job, result, stager)
    if result and result.superseded:
        retire_result(store, result, result.superseded.reason)
    elif result and job.is_for_board and not store.exists(pictures_key):
        retire_result(store, result, "It was computed again, to draw its lost pictures.")
    else:
        usable = result
    work = job.work()
    if usable is None and stager.workspace.settings.broker and len(work) > SMALL_JOB:
        return None, list(work)  # a dispatcher looks them up, while the first ones are computed
    return usable, unfinished(store, work)


def discard_samples(samples: ImageSet, store: Store) -> None:
    """Delete everything computed from a set, and supersede its results, for --recompute."""
    for output in stored_outputs(store, samples.shards[0].id).values():
        for key in factor_keys(samples, output.protocol) if output.protocol else ():
            store.delete(key)
    for shard in samples.shards:
        for key in list_keys(store, keys.shard(shard.id)):
            store.delete(key)
    supersede(store, samples.id, "recomputed", "Its images were computed again, with --recompute.")
