"""Drives the real dispatcher and task logic through seeded faults, on a virtual clock.

    python benchmarks/simulation.py [RUNS] [FIRST_SEED]

Each run has 100 faults. A seed replays exactly, so `simulation.py 1 SEED` repeats a failure.
"""

import os
import sys
from collections import Counter

import harness

import servers
from simulation.faults import run


def main(runs: int = 100, first: int = 0) -> bool:
    faults, verdicts, hours, made, needed = Counter(), Counter(), 0.0, 0, 0
    with harness.workspace() as folder:
        redis = servers.Redis(folder)
        redis.start()
        try:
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
