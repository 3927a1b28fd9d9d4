"""Drives the real dispatcher and task logic through seeded faults, on a virtual clock.

    python benchmarks/simulation.py [RUNS] [FIRST_SEED]

Each run has 100 faults. A seed replays exactly, so `simulation.py 1 SEED` repeats a failure.
With 0 runs, it instead times jobs on 16 workers of which one is slow, and on 200 idle ones.
"""

import os
import sys
from collections import Counter
from functools import partial

import harness

import servers
from simulation.clock import clock
from simulation.faults import run
from simulation.fleet import SHARD, Fleet, simulate


def time_job(workers: int, shards: int, slowness: float, fleet: Fleet) -> tuple[float, int]:
    """Return a job's seconds, and how many workers took part. Two shards are its reference."""
    first, *_ = (fleet.add_worker() for _ in range(workers))
    first.machine.slowness = slowness
    fleet.add_dispatcher()
    clock.sleep(1)
    began = clock.now
    fleet.submit(1, (shards - 2) * SHARD)
    assert fleet.wait_for_jobs(3600) and fleet.verdicts() == ["right"]
    return clock.now - began, len(fleet.images_made)


def stragglers(url: str) -> None:
    rows: list[list[object]] = [
        ["Workers", "Shards", "Seconds", "Workers used", "One slow", "Ratio"]
    ]
    for workers, shards in [*((16, n) for n in (8, 16, 32, 48, 50, 64, 100, 200)), (200, 50)]:
        (even, used), (slow, _) = (
            simulate(partial(time_job, workers, shards, s), url) for s in (1, 10)
        )
        rows.append([workers, shards, even, used, slow, slow / even])
    harness.table("One worker at a tenth of the speed, with shards of 10 s", rows)


def main(runs: int = 100, first: int = 0) -> bool:
    faults, verdicts, hours, made, needed = Counter(), Counter(), 0.0, 0, 0
    with harness.workspace() as folder:
        redis = servers.Redis(folder)
        redis.start()
        try:
            if not runs:
                stragglers(redis.url)
                return True
            for seed in range(first, first + runs):
                found = run(seed, redis.url)
                print(f"Seed {seed}: {dict(found.verdicts)}, trace {found.trace}", flush=True)
                faults, verdicts = faults + found.faults, verdicts + found.verdicts
                hours += found.seconds / 3600
                made, needed = made + found.images_made, needed + found.images_needed
        finally:
            redis.kill()
    harness.table("Faults", [["Fault", "Times"], *sorted(faults.items())])
    print(f"\n{faults.total():,} faults in {hours:.1f} virtual hours. Jobs: {dict(verdicts)}.")
    print(f"Each sample was made {made / needed:.2f} times.")
    return set(verdicts) == {"right"}


if __name__ == "__main__":
    if os.environ.get("PYTHONHASHSEED") != "0":  # which fixes the order of sets
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    sys.exit(not main(*map(int, sys.argv[1:])))
