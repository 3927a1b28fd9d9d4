"""Measures what a store takes: each sample, a partial's scatter, and a year of a watch.

    python benchmarks/storage.py [samples] [scatter] [watch]

The network is a stand-in with Inception's 2,048 features, so the sizes are real.
"""

import os
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch

import harness
from harness import table

import fidfleet
import tunable
from fidfleet.admin.usage import measure_usage
from fidfleet.nightly.passes import run_pass
from fidfleet.nightly.watch import read_watches
from fidfleet.results.finished import find_job
from fidfleet_storage.backends.local import LocalStore
from fidfleet_storage.formats import keys
from fidfleet_storage.moments import Moments, total_moments
from fidfleet_storage.records.result import Provenance
from fidfleet_storage.records.sets import Output, Shard
from fidfleet_storage.repositories.outputs import encode_partial, read_output
from fidfleet_workers.shard.extraction import Extracted, ShardResult

WIDTH, SPATIAL_WIDTH = 2048, 2023
SAMPLES, FULL, KEEP, NIGHTS, YEAR = 5000, 50_000, 5, 9, 365
PROVENANCE = Provenance("cpu", {}, {})
WATCH = f"""
[[watch]]
name = "run"
checkpoints = "run/*"
generator = "tunable:load"
reference = "real.npy"
protocol = "wide"
store = "watch"
samples = {SAMPLES}
settle_seconds = 0
keep = {KEEP}
"""


def per_sample() -> None:
    """Scores 1,000 samples. sFID needs Inception, so its layer is random rows of that width."""
    rows, reference = [], tunable.real_images(100)
    for size in (1000, 250, 16):
        store = LocalStore(Path(f"shards-of-{size}"))
        request = dict(generator="tunable:load", n=1000, shard_size=size, protocol="wide")
        result = fidfleet.score(**request, reference=reference, store=store.url, progress=False)
        shards = find_job(store, result.job).samples.shards
        stored = [each for shard in shards for each in store.objects(keys.shard(shard.id))]
        features = sum(each.size for each in stored if "/partial-" in each.key)
        layer = Extracted({Output("spatial", "p"): torch.rand(size, SPATIAL_WIDTH)}, Counter())
        ((_, spatial),) = ShardResult.of("", Shard("s", 0, size), layer, PROVENANCE).objects()
        sizes = features / 1000, sum(each.size for each in stored) / 1000, len(spatial) / size
        rows.append([size, *(f"{each:,.0f}" for each in sizes)])
    table("Bytes for each sample", [["Shard", "Features", "With thumbnails", "sFID adds"], *rows])


def scatter() -> None:
    """Reads and merges 8,000 rows from a folder, on one thread, and takes the least CPU time."""
    from threadpoolctl import threadpool_limits

    store, output, rows = LocalStore(Path("scatter")), Output("partial", "p"), []

    def merge(shards: int, has_scatter: bool) -> float:
        start = time.process_time()
        stored = (read_output(store, str(has_scatter), output) for _ in range(shards))
        total_moments(each.packed if each.has_scatter else each.rows for each in stored)
        return (time.process_time() - start) / shards

    for size in (125, 250, 500, 1000):
        features, cells = np.random.RandomState(0).rand(size, WIDTH).astype(np.float32), []
        for has_scatter in (True, False):
            key = keys.output(str(has_scatter), output)
            moments = Moments.of(features) if has_scatter else None
            store.replace(key, data := encode_partial(key, features, moments, PROVENANCE))
            with threadpool_limits(1):
                seconds = min(merge(8000 // size, has_scatter) for _ in range(3))
            cells.append(f"{len(data) / 1e6:.1f} MB, {1000 * seconds:.0f} ms")
        rows.append([size, *cells])
    table("One partial, and its share of the merge", [["Rows", "With a scatter", "Without"], *rows])


def watch() -> None:
    """Runs a pass each night, and counts the disk blocks of every file and folder of the store."""
    np.save("real.npy", tunable.real_images(SAMPLES))
    Path("fidfleet.toml").write_text(WATCH)
    Path("run").mkdir()
    sizes = []
    for night in range(NIGHTS):
        Path(f"run/step-{night}").write_text(str(1 - night / 20))
        outcome = run_pass(read_watches()[0], retry=False)
        assert outcome.error is None and len(outcome.points) == 1, outcome
        sizes.append(sum(512 * path.stat().st_blocks for path in Path("watch").rglob("*")))
    base = sizes[KEEP - 1]
    growth = (sizes[-1] - base) / (NIGHTS - KEEP)
    kinds = measure_usage(LocalStore(Path("watch")), 0).kinds
    # All but the reference's one factor is scaled with the samples, even records, so it errs high.
    fixed, scale = kinds["cached factors"], FULL / SAMPLES
    first = np.array([base, fixed + scale * (base - fixed)]) / 1e6
    each = np.array([growth, scale * growth]) / 1e6
    table(
        f"A watch with keep = {KEEP}, and as many reference images as samples, in MB",
        [
            ["", f"{SAMPLES:,} samples", f"Scaled to {FULL:,}"],
            [f"After {KEEP} checkpoints", *first],
            ["Each further checkpoint", *each],
            [f"After {YEAR}", *(first + (YEAR - KEEP) * each)],
        ],
    )
    table(f"After {NIGHTS}", [["Kind", "MB"], *([kind, n / 1e6] for kind, n in kinds.items())])


def main() -> None:
    parts = {"samples": per_sample, "scatter": scatter, "watch": watch}
    with harness.workspace() as folder:
        os.chdir(folder)
        os.environ.pop("FIDFLEET_BROKER", None)
        os.environ["FIDFLEET_CACHE"] = str(folder / "cache")
        for name in sys.argv[1:] or parts:
            parts[name]()


if __name__ == "__main__":
    main()
