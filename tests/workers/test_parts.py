"""A shard that is put together from parts is the shard that one worker would have made."""

from dataclasses import replace

import numpy as np
import pytest

from fidfleet.config.option_sets import SCORE
from fidfleet.plan.job import plan_job
from fidfleet.plan.stager import open_stager
from fidfleet.run.local_executor import open_runner
from fidfleet_storage.formats import keys
from fidfleet_storage.repositories.shard_parts import part_of
from fidfleet_workers.shard.parts import join_parts
from making import write_files

GLOBAL_NOISE = """
import torch
def load(checkpoint, device):
    return lambda batch: torch.randn(len(batch), 3, 8, 8).tanh()
"""


@pytest.mark.parametrize(
    ("source", "part_batch", "made_again"),
    [("files", 5, [10, 5]), ("noisy:load", 5, [10, 5]), ("noisy:load", 3, [10, 5, 30])],
)
def test_stored_parts_are_used_and_only_the_rest_is_computed(
    tmp_path, real, source, part_batch, made_again
):
    write_files(tmp_path, {"noisy.py": GLOBAL_NOISE})
    samples = dict(samples=real) if source == "files" else dict(generator=source, n=30)
    spec, counts = SCORE.parse(samples | dict(reference=real), str), []
    with open_stager(spec.run) as stager, open_runner(stager) as runner:
        job, store = plan_job(spec, stager), stager.store
        work = job.work()[job.samples.shards[0].id]

        def compute(work, batch=5):
            counts.append(work.shard.count)
            return runner.compute(work, job.protocols, batch, lambda done: None)

        whole = compute(work)
        incomplete = replace(part_of(work, range(25, 30)), outputs=work.outputs[:1])
        overlapping = part_of(work, range(15, 25))
        for part in (part_of(work, range(10, 20)), overlapping, incomplete):
            for key, data in compute(part, part_batch).objects():
                store.create(key, data)
        for key, data in compute(part_of(work, range(20, 25)), part_batch).objects():
            store.create(key, data)
        counts.clear()
        joined = join_parts(store, work, store.keys(keys.shard(work.shard.id)), compute)
    assert (counts, joined.shard_id, joined.provenance) == (
        made_again,
        whole.shard_id,
        whole.provenance,
    )
    for output in work.outputs:
        np.testing.assert_array_equal(joined.arrays[output], whole.arrays[output])
