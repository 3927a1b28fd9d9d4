"""Each sample's name, label and caption."""

from collections.abc import Sequence

from fidfleet_storage.formats import documents, keys
from fidfleet_storage.records.sets import Generator, ImageSet, Sample, SampleList, Shard
from fidfleet_workers.generators import streams
from fidfleet_workers.sources.inputs import Inputs


def list_samples(images: ImageSet, shards: Sequence[Shard], inputs: Inputs) -> list[Sample] | None:
    """List the samples in some `shards` of a set, or None for files planned without names."""
    samples: list[Sample] = []
    if (generator := images.generator) is None:
        for shard in shards:
            if not (stored := documents.find(inputs.store, keys.sample_list(shard.id), SampleList)):
                return None
            samples += stored.samples
        return samples
    prompts = inputs.prompts(generator)
    for shard in shards:
        samples += generated_samples(generator, shard.indices, prompts)
    return samples


def generated_samples(
    generator: Generator, indices: range, prompts: Sequence[str] | None
) -> list[Sample]:
    """Describe the samples at some `indices`, given all of the job's `prompts`."""
    labels = streams.labels(generator, indices).tolist() if generator.classes else None
    return [
        Sample(
            i, f"{i:06d}", labels and labels[row], prompts[i % len(prompts)] if prompts else None
        )
        for row, i in enumerate(indices)
    ]
