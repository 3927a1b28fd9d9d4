"""Samples a generator that is in memory, with each rank making its share."""

import uuid
from collections.abc import Iterator
from dataclasses import replace

from fidfleet.config.specs import GeneratorSpec
from fidfleet.plan.generated import plan_generator
from fidfleet.run.live.session import Session
from fidfleet.run.live.streamed import SAMPLE_SHARD_SIZE, in_sequence
from fidfleet_storage.errors import WorkerUnusable
from fidfleet_storage.records.sets import ImageSet
from fidfleet_workers.generators.registry import kind_of
from fidfleet_workers.generators.sampling import Sampling
from fidfleet_workers.live.collector import ShardCollector
from fidfleet_workers.live.datasets import Share
from fidfleet_workers.live.generator import LiveGenerator
from fidfleet_workers.runtime.devices import is_out_of_memory
from fidfleet_workers.shard.samples import generated_samples

_FILLER_SAMPLES = 2  # not 1, which a stray squeeze() in a model would turn into another shape


def plan_live_generator(session: Session, spec: GeneratorSpec) -> tuple[ImageSet, list[str] | None]:
    """Plan a live generator's samples, and read its prompts, which only rank 0 needs to have."""
    size = session.spec.run.shard_size or SAMPLE_SHARD_SIZE
    if session.spec.outputs.save_samples:  # a shard's pixels are then in memory together
        size = session.spec.run.shard_size or kind_of(spec.model.generator).shard_size
    images = plan_generator(spec, size, session.stager, is_live=True)
    images = replace(images, id=uuid.uuid4().hex, kind="live")  # the weights may have changed
    assert images.generator
    return images, session.stager.inputs.prompts(images.generator)


def generate(
    session: Session, generator: LiveGenerator, planned: ImageSet, prompts: list[str] | None
) -> ImageSet:
    """Make and extract the samples that `plan_live_generator` planned, and return their set.

    All ranks call the generator equally often, and check between calls that none has failed. A
    model whose weights are spread over the ranks would otherwise wait for ever.
    """
    record, ranks, progress = planned.generator, session.ranks, session.stager.progress
    assert record
    size = session.spec.run.batch_size or kind_of(record.name).batch_size
    device = session.runner.device
    model_device = device if session.spec.run.device else generator.device or device
    wanted, loaded = session.wanted(is_reference=False), generator.loaded(model_device, prompts)
    collector = ShardCollector(
        planned.label,
        session.runner,
        wanted,
        session.layered.store,
        planned.preparation,
        shard_size=None,
        by_content=False,
    )
    spans, calls = _spans(planned, size, ranks.share)

    def steps() -> Iterator[int]:
        """Call the generator once for each step, and yield the number of samples so far."""
        for span in spans:
            sampling = Sampling(record, loaded, model_device)
            batches = sampling.batches(span, size)
            for start in span[::size]:
                indices = range(start, min(start + size, span.stop))
                samples = generated_samples(record, indices, prompts) if wanted.declared else []
                collector.add(next(batches), samples)
                if indices.stop == span.stop:
                    # The last checks run in this step. If they failed in the next, the other ranks
                    # would be inside the generator by then.
                    next(batches, None)
                    collector.end_shard(sampling)
                yield collector.count
        if sum(-(-len(span) // size) for span in spans) < calls:  # one call short of the others
            filler = (spans[-1] if spans else range(planned.count))[:_FILLER_SAMPLES]
            Sampling(record, loaded, model_device).call(filler)
            yield collector.count
        collector.flush()
        yield collector.count

    stepper = steps()

    def step() -> int:
        try:
            return next(stepper)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise WorkerUnusable(
                f"{record.name} runs out of memory. Give a batch_size below {size}."
            ) from None

    try:
        with generator.evaluating(), progress.stage("Scoring", planned.count):
            for _ in range(calls + 1):
                progress.advance_to(sum(ranks.each(step)))
    finally:
        collector.abandon()
    parts = ranks.each(lambda: collector.shards)
    session.collect([[shard.id for shard in part] for part in parts], wanted, session.scratch)
    shards = in_sequence([shard for part in parts for shard in part])
    ids = [shard.id for shard in shards]
    session.computed.update(ids)
    if not session.keeps_features:
        session.temporary.update(ids)
    return replace(planned, shards=shards)


def _spans(planned: ImageSet, size: int, share: Share) -> tuple[list[range], int]:
    """Return one rank's samples, as a range for each shard, and the most calls that a rank makes.

    Ranks take whole batches, so the batches are the same for any number of ranks. Even a generator
    that draws from the global random state, which is seeded for each batch, gives the same samples.
    """
    shards = [shard.indices for shard in planned.shards]
    starts = [*(start for shard in shards for start in shard[::size]), planned.count]
    own = share.of(len(starts) - 1)
    first, end = starts[own.start], starts[own.stop]
    spans = (range(max(shard.start, first), min(shard.stop, end)) for shard in shards)
    return [span for span in spans if span], -(-(len(starts) - 1) // share.ranks)
