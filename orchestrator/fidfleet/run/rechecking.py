"""Checks data that release 0.1.0 stored, before it is reused.

This module exists only because release 0.1.0 lacked several input checks, and so stored some wrong
scores. It makes those checks after the fact. `results.superseding` records the faults that it
finds.
"""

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
    """Raise `BadInput` if release 0.1.0 misread a named reference or a board's reference.

    Such a reference comes from the store, so this request has not checked its files. Their stored
    copy is inspected once, and the outcome is recorded.
    """
    store, inputs = stager.store, stager.inputs
    if reference.statistics or reference.value_range or reference.shards[0].content in stager.local:
        return
    if reference.kind == "files" and not store.exists(keys.inspected(reference.id)):
        headers = HeaderChecks()
        with suppress(BadInput):  # the copy may be gone, while its features are still usable
            # 16-bit files with too small a range already show in the first shard, so the other
            # shards are read only for as long as the fault persists.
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
    """Apply the checks that release 0.1.0 lacked to a job's stored samples and `result`.

    Raises `BadInput` if the request is now refused. Otherwise returns `result`, marked as
    superseded if its outputs turn out to have come from different samples.
    """
    store, samples = stager.store, job.samples
    sides = [(samples, result.samples), (job.reference, result.reference)] if result else []
    for images, summary in sides[: 1 if job.is_for_board else 2]:  # skips a board's reference
        if not (images.generator or images.mixed_sizes) and (odd := odd_sizes(summary.resolutions)):
            raise odd_files_error(images, odd, images.shards, stager.inputs)
    if samples.generator is None:
        return result
    first = read_provenance(store, samples.shards[0].id, job.sample_outputs[0])
    # If garbage collection has deleted the shards, only the result can show who made them.
    # The caller passes a result only if it involves release 0.1.0.
    if not (first.versions["fidfleet"] == FIRST_RELEASE if first else result):
        return result
    if not store.exists(keys.rechecked(samples.id)):
        _recheck_generator(samples, first, stager)
    if first and first.noise_batch_size and _discard_mismatched_outputs(job, store) and result:
        return replace(result, superseded=Superseded("Its outputs came from different samples."))
    return result


def _recheck_generator(samples: ImageSet, first: Provenance | None, stager: InputStager) -> None:
    """Load the generator with today's checks of its weights, once for each set.

    A few samples are drawn only if its stated value range is in doubt. `first` is the provenance of
    the set's first shard.
    """
    store, generator = stager.store, samples.generator
    assert generator
    check_range = _may_exceed_stated_range(generator, first)
    if not (check_range or _loads_weights(generator)):
        return
    from fidfleet_workers.checkpoints import WeightsRefused, WeightsUnreadable
    from fidfleet_workers.shard.runner import ShardRunner  # torch is slow to import

    count = min(samples.count, MIN_SAMPLES_TO_CHECK) if check_range else 0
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


def _may_exceed_stated_range(generator: Generator, first: Provenance | None) -> bool:
    """Whether the first shard's provenance fails to rule out values far outside the range."""
    if generator.name in BUILT_IN or not generator.value_range:
        return False
    if first is None:
        return True
    low, high = outlier_bounds(*generator.value_range)
    observed = first.float_range
    return observed is not None and not low <= observed[0] <= observed[1] <= high


def _loads_weights(generator: Generator) -> bool:
    """Whether the generator may load weights through fidfleet, whose checks are now stricter."""
    if generator.name in BUILT_IN:
        return generator.name == "dcgan"
    if generator.snapshot:
        return bool(generator.checkpoint or generator.assets)
    sources = reachable_code(generator.name.partition(":")[0], Path.cwd()).sources
    return any(b"load_weights" in source.text for source in sources.values())


def _discard_mismatched_outputs(job: Job, store: Store) -> bool:
    """Delete outputs that were added later, at a batch size that gave different samples.

    A generator that uses a global random state makes different samples at each batch size. Saved
    images do not record their batch size, so all of them are deleted. Returns whether any features
    were deleted.
    """
    partial, *others = (output for output in job.sample_outputs if output != Output("thumbnails"))
    found = False
    for shard in job.samples.shards if others else ():
        if (first := read_provenance(store, shard.id, partial)) is None:
            continue
        for output in others:
            later = read_provenance(store, shard.id, output)
            if later is None or later.noise_batch_size != first.noise_batch_size:
                store.delete(keys.output(shard.id, output))
                found |= later is not None
    return found
