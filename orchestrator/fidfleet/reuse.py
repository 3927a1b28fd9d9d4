"""Decides what a job may take from the store, and what it must compute."""

from contextlib import closing

from fidfleet.plan.desk import Desk
from fidfleet.rechecking import check_stored_reference, recheck
from fidfleet.results import retire_result, stored_result
from fidfleet.superseding import supersede, uses_first_release
from fidfleet_storage import documents, keys
from fidfleet_storage.factors import factor_key
from fidfleet_storage.layout import listed
from fidfleet_storage.outputs import stored_outputs, unfinished
from fidfleet_storage.records.job import Job
from fidfleet_storage.records.result import Result
from fidfleet_storage.repair import fault_of
from fidfleet_workers.generators.user_code import CodePolicy


def take_stock(job: Job, desk: Desk) -> tuple[Result | None, list[str]]:
    """The result, if one can be used, and the ids of the shards that are still to be computed.

    A job with a result may still lack shards, after gc or damage. Asking again restores them.
    Raises if the store holds a result for this request that would now be refused.
    """
    desk.pin(job)
    store = desk.workspace.patient_store
    for key in (keys.result(job.id), *[keys.exhibits(job.id)] * job.exhibits):
        if (found := fault_of(store, key)) and found.state != "unsupported":
            desk.progress.note(f"{key} is damaged. It is set aside, and computed again.")
            documents.set_aside(store, key)
    result = stored_result(store, job.id)
    check_stored_reference(job.reference, desk)
    if result is None or uses_first_release(result):
        result = recheck(job, result, desk)
    if result and result.superseded:
        retire_result(store, result, result.superseded.reason)
    elif result and job.exhibits and not store.exists(keys.exhibits(job.id)):
        retire_result(store, result, "It was computed again, to draw its lost pictures.")
    elif result:
        return result, list(unfinished(store, job.work()))
    return None, list(unfinished(store, job.work()))


def discard_samples(job: Job, desk: Desk) -> None:
    """For --recompute: delete what was computed from the samples, and supersede their results.

    The reference is left alone, since the results of boards and watches stand on it.
    """
    store, settings, samples = desk.workspace.patient_store, desk.workspace.settings, job.samples
    take_stock(job, desk)
    if not settings.broker:  # nothing is deleted if this machine cannot begin
        from fidfleet_workers.shard import ShardRunner  # torch is slow to import

        with closing(ShardRunner(settings.device, desk.weights, CodePolicy())) as runner:
            runner.prepare(job.protocols)
            if samples.generator:
                runner.try_generator(samples.generator, 0, None)
    for output in stored_outputs(store, samples.shards[0].id):
        if output.protocol:
            store.delete(factor_key(samples, output.protocol))
    for shard in samples.shards:
        for key in listed(store, keys.shard(shard.id)):
            store.delete(key)
    supersede(store, samples.id, "recomputed", "Its images were computed again, with --recompute.")
