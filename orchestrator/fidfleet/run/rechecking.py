"""Makes the checks that release 0.1.0 did not, before anything that it computed is used again."""

from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from fidfleet.plan.stager import InputStager
from fidfleet.results.set_checks import odd_files_error, odd_sizes
from fidfleet.results.superseding import recorded_refusal, supersede
from fidfleet_storage import FIRST_RELEASE
from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import BadInput, FidfleetError
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.records.job import Job
from fidfleet_storage.records.result import Provenance, Result, Superseded
from fidfleet_storage.records.sets import Generator, ImageSet, Output
from fidfleet_storage.repositories.outputs import read_provenance
from fidfleet_workers.generators.registry import BUILT_IN
from fidfleet_workers.generators.source_code import reachable_code
from fidfleet_workers.generators.user_code import CodePolicy
from fidfleet_workers.sources.header_checks import HeaderChecks
from fidfleet_workers.sources.value_range import MIN_SAMPLES_TO_CHECK, WrongRange, outlier_bounds


def check_stored_reference(reference: ImageSet, stager: InputStager) -> None:
    """A named reference, or a board's, was not planned just now. Look at its stored copy once."""
    store, inputs = stager.store, stager.inputs
    if reference.statistics or reference.value_range or reference.shards[0].content in stager.local:
        return
    if reference.kind == "files" and not store.exists(keys.inspected(reference.id)):
        headers = HeaderChecks()
        with suppress(BadInput):  # its features may do without the copy
            # A small range shows in the first shard. Only then are the others worth reading.
            for shard in reference.shards:
                for file in inputs.images(reference, shard):
                    headers.check(file)
                if not headers.fault_in_first_release():
                    break
            if reason := headers.fault_in_first_release():
                supersede(store, reference.id, "refused", reason)
            documents.write(store, keys.inspected(reference.id), "Its stored copy was looked at.")
    if reason := recorded_refusal(store, reference.id):
        raise BadInput(
            f"The stored reference {reference.label} was read wrongly. {reason} Score against its "
            "files to learn what to change. Then add the reference, or create its board, anew."
        )


def recheck(job: Job, result: Result | None, stager: InputStager) -> Result | None:
    """Make the checks that the first release did not, where it computed the samples."""
    store, samples = stager.store, job.samples
    sides = [(samples, result.samples), (job.reference, result.reference)] if result else []
    for images, summary in sides[: 1 if job.exhibits else 2]:
        if not (images.generator or images.mixed_sizes) and (odd := odd_sizes(summary.resolutions)):
            raise odd_files_error(images, odd, images.shards, stager.inputs)
    if samples.generator is None:
        return result
    first = read_provenance(store, samples.shards[0].id, job.sample_outputs[0])
    # After gc, a result is all that is left of its shards.
    if not (first.versions["fidfleet"] == FIRST_RELEASE if first else result):
        return result
    if not store.exists(keys.rechecked(samples.id)):
        _load_again(samples, first, stager)
    if first and first.noise_batch_size and _discard_other_pixels(job, store) and result:
        return replace(result, superseded=Superseded("Its outputs came from different samples."))
    return result


def _load_again(samples: ImageSet, first: Provenance | None, stager: InputStager) -> None:
    """Load the generator once. Draw a few samples only if a stated range is in doubt."""
    store, generator = stager.store, samples.generator
    assert generator
    doubtful_range = _may_pass_stated_range(generator, first)
    if not (doubtful_range or _loads_weights(generator)):
        return
    from fidfleet_workers.checkpoints import WeightsRefused, WeightsUnreadable
    from fidfleet_workers.shard.runner import ShardRunner  # torch is slow to import

    count = min(samples.count, MIN_SAMPLES_TO_CHECK) if doubtful_range else 0
    try:
        runner = ShardRunner(stager.workspace.settings.device, stager.inputs, CodePolicy())
        with closing(runner):
            runner.try_generator(generator, count, first.noise_batch_size if first else None)
    except FidfleetError as error:
        if isinstance(error, WeightsRefused | WrongRange) and type(error) is not WeightsUnreadable:
            supersede(store, samples.id, "refused", str(error))
        if reason := recorded_refusal(store, samples.id):
            raise BadInput(reason) from error
        # A machine that only submits jobs may lack a package, a file or the memory.
        stager.progress.note(f"Reusing samples of release {FIRST_RELEASE} unchecked: {error}")
    else:
        documents.write(store, keys.rechecked(samples.id), "Its generator still loads.")


def _may_pass_stated_range(generator: Generator, seen: Provenance | None) -> bool:
    if generator.name in BUILT_IN or not generator.value_range or (seen and not seen.float_range):
        return False
    low, high = outlier_bounds(*generator.value_range)
    return not (
        seen and seen.float_range and low <= seen.float_range[0] <= seen.float_range[1] <= high
    )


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
