"""Decides what a job may take from the store, and what it must compute."""

from contextlib import closing, suppress
from pathlib import Path

from fidfleet.plan.desk import Desk
from fidfleet.results import retire_result, stored_result
from fidfleet.set_checks import odd_files_error, odd_sizes
from fidfleet.superseding import recorded_fault, supersede, uses_first_release
from fidfleet_storage import FIRST_RELEASE, documents, keys
from fidfleet_storage.errors import BadInput, Damaged, FidfleetError
from fidfleet_storage.factors import factor_key
from fidfleet_storage.layout import listed
from fidfleet_storage.outputs import read_provenance, unfinished
from fidfleet_storage.records.job import Job
from fidfleet_storage.records.result import Provenance, Result
from fidfleet_storage.records.sets import Generator, ImageSet, Output
from fidfleet_storage.repair import fault_of
from fidfleet_storage.store import Store
from fidfleet_workers.generators.catalogue import BUILT_IN
from fidfleet_workers.generators.source_code import reachable_code
from fidfleet_workers.generators.user_code import CodePolicy
from fidfleet_workers.value_range import ENOUGH_TO_JUDGE, WrongRange, far_limits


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
    if result and job.exhibits and not store.exists(keys.exhibits(job.id)):
        retire_result(store, result, "It was computed again, to draw its lost pictures.")
        result = None
    if result is None or uses_first_release(result):
        result = _recheck(job, result, desk)
    for images in (job.samples, job.reference):
        if fault := recorded_fault(store, images.id):
            raise BadInput(
                f"An earlier score of {images.label} was found to be wrong. {fault.reason} "
                "To check that anew, add --recompute."
            )
    return result, list(unfinished(store, job.work()))


def discard(job: Job, sets: list[ImageSet], desk: Desk) -> None:
    """For --recompute: delete what was computed from `sets`. The job's result is kept aside."""
    desk.pin(job)
    store = desk.workspace.patient_store
    with suppress(Damaged):  # `take_stock` sets it aside
        if result := stored_result(store, job.id):
            retire_result(store, result, "It was to be computed again, with --recompute.")
    store.delete(keys.exhibits(job.id))
    for images in sets:
        for shard in images.shards:
            for key in listed(store, keys.shard(shard.id)):
                store.delete(key)
        for protocol in job.protocols:
            store.delete(factor_key(images, protocol))
        store.delete(keys.superseded(images.id))


def _recheck(job: Job, result: Result | None, desk: Desk) -> Result | None:
    """Make the checks that the first release did not, where it computed the samples."""
    store, samples = desk.workspace.patient_store, job.samples
    sides = [(samples, result.samples), (job.reference, result.reference)] if result else []
    for images, summary in sides[: 1 if job.exhibits else 2]:
        if not (images.generator or images.mixed_sizes) and (odd := odd_sizes(summary.resolutions)):
            raise odd_files_error(images, odd, images.shards, desk.weights.inputs)
    if samples.generator is None:
        return result
    first = read_provenance(store, samples.shards[0].id, job.sample_outputs[0])
    if first is None or first.versions["fidfleet"] != FIRST_RELEASE:
        return result
    if not store.exists(keys.rechecked(samples.id)):
        _load_again(samples, first, desk)
    if first.noise_batch_size and _discard_other_pixels(job, store) and result:
        retire_result(store, result, "Its outputs came from different samples.")
        return None
    return result


def _load_again(samples: ImageSet, first: Provenance, desk: Desk) -> None:
    """Load the generator once. Draw a few samples only if their stored extremes raise a doubt."""
    store, generator = desk.workspace.patient_store, samples.generator
    assert generator
    doubtful_range = _passes_stated_range(generator, first)
    if not (doubtful_range or _loads_weights(generator)) or recorded_fault(store, samples.id):
        return
    from fidfleet_workers.checkpoints import WeightsRefused, WeightsUnreadable
    from fidfleet_workers.shard import ShardRunner  # torch is slow to import

    count = min(samples.count, ENOUGH_TO_JUDGE) if doubtful_range else 0
    try:
        runner = ShardRunner(desk.workspace.settings.device, desk.weights, CodePolicy())
        with closing(runner):
            runner.try_generator(generator, count, first.noise_batch_size)
    except FidfleetError as error:
        if isinstance(error, WeightsRefused | WrongRange) and type(error) is not WeightsUnreadable:
            supersede(store, samples.id, str(error))
            raise
        # A machine that only submits jobs may lack a package, a file or the memory.
        desk.progress.note(f"Reusing samples of release {FIRST_RELEASE} unchecked: {error}")
    else:
        documents.write(store, keys.rechecked(samples.id), "Its generator still loads.")


def _passes_stated_range(generator: Generator, seen: Provenance) -> bool:
    if generator.name in BUILT_IN or not (generator.value_range and seen.float_range):
        return False
    low, high = far_limits(*generator.value_range)
    return seen.float_range[0] < low or seen.float_range[1] > high


def _loads_weights(generator: Generator) -> bool:
    if generator.name in BUILT_IN:
        return generator.name == "dcgan"
    if generator.snapshot:
        return bool(generator.checkpoint or generator.assets)
    sources = reachable_code(generator.name.partition(":")[0], Path.cwd()).sources
    return any(b"load_weights" in source.text for source in sources.values())


def _discard_other_pixels(job: Job, store: Store) -> bool:
    """Delete outputs that were added later, at a batch size that gave other samples.

    Returns whether any of them were features. Saved images do not say, and so are all deleted.
    """
    partial, *others = (output for output in job.sample_outputs if output != Output("thumbnails"))
    found = False
    for shard in job.samples.shards if others else ():
        first = read_provenance(store, shard.id, partial)
        for output in others if first else ():
            later = read_provenance(store, shard.id, output)
            if first and not (later and later.noise_batch_size == first.noise_batch_size):
                store.delete(keys.output(shard.id, output))
                found |= later is not None
    return found
