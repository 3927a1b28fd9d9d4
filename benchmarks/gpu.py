"""The time for 50,000 dcgan samples on a GPU. speed.py runs it."""

from functools import partial
from pathlib import Path

import torch

from harness import table, timed

from fidfleet_storage.backends.local import LocalStore
from fidfleet_storage.blobs.attachments import attach_file
from fidfleet_storage.records.job import ShardWork
from fidfleet_storage.records.sets import Generator, ImageSet, Shard
from fidfleet_workers.generators.dcgan import DCGAN
from fidfleet_workers.shard.writer import BackgroundWriter
from tools import Ours

SAMPLES = 50_000
WAYS = {
    f"{precision}{' with CUDA graphs' * graphs}": (precision, graphs)
    for precision in ("float32", "float16")
    for graphs in (False, True)
}


def generation(folder: Path) -> None:
    """From loading the models to the last stored partial."""
    torch.manual_seed(0)
    torch.save({"gen": DCGAN().state_dict()}, folder / "dcgan.pt")
    checkpoint = attach_file(folder / "dcgan.pt")
    generator = Generator("dcgan", checkpoint=checkpoint.record, value_range=(-1, 1))
    shards = tuple(Shard(f"dcgan-{start}", start, 1000) for start in range(0, SAMPLES, 1000))
    images = ImageSet("dcgan", "dcgan", "generated", shards, generator)

    def score(precision: str, cuda_graphs: bool) -> None:
        ours = Ours(folder / "weights.pth", "cuda", precision, cuda_graphs)
        store = LocalStore(folder / f"store-{precision}-{cuda_graphs}")
        ours.local[checkpoint.record.sha256] = checkpoint.files
        writer = BackgroundWriter()
        for shard in shards:
            work = ShardWork(images, shard, ours.outputs)
            computed = ours.runner.compute(work, [ours.pinned], None, lambda done: None)
            writer.write(store, computed.objects())
        writer.wait()
        ours.runner.close()

    times = {name: timed(partial(score, *way)) for name, way in WAYS.items()}
    rows = ([name, seconds, round(SAMPLES / seconds)] for name, seconds in times.items())
    table(f"{SAMPLES:,} dcgan samples", [["Precision", "Seconds", "Images a second"], *rows])
