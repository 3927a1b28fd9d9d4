"""Each sample's name, label and caption."""

import json
from collections.abc import Sequence

from fidfleet_storage.formats import documents, keys
from fidfleet_storage.records.sets import ImageSet, Sample, SampleList, Shard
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
    file = generator.prompts
    prompts = json.loads(inputs.attachment(file).read_bytes()) if file else [None]
    for indices in (range(shard.start, shard.start + shard.count) for shard in shards):
        labels = streams.labels(generator, indices).tolist() if generator.classes else None
        for row, i in enumerate(indices):
            samples.append(Sample(i, f"{i:06d}", labels and labels[row], prompts[i % len(prompts)]))
    return samples
