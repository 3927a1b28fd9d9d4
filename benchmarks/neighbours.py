"""Precision and recall, KID and copy detection from features, beside torch-fidelity and prdc.

    python benchmarks/neighbours.py [COUNT...]

It uses Inception's features of CIFAR-10's training set and of a small GAN's samples, which
cifar_features.py extracts. Each tool runs in a process of its own, on the CPU and with at most
MEMORY_GB of memory. The default counts take over fifteen minutes on two cores.
"""

import contextlib
import io
import json
import resource
import sys
import time

import numpy as np
import torch

import harness

import fidfleet
from cifar_features import features

MEMORY_GB = 21


def ours(fake, real, names):
    inputs = fidfleet.MetricInputs(*map(fidfleet.InMemoryFeatures, (fake, real)), "cpu")
    return [fidfleet.find_metric(name).evaluate(inputs).value for name in names]


def fidelity_overlap(fake, real):
    from torch_fidelity.metric_prc import prc_features_to_metric

    # By default it holds two whole matrices of distances at once, and more while it joins them.
    options = dict(save_cpu_ram=12 * len(fake) * len(real) > MEMORY_GB * 1e9, verbose=False)
    found = prc_features_to_metric(*map(torch.from_numpy, (fake, real)), **options)
    return found["precision"], found["recall"]


def prdc(fake, real):
    from prdc import compute_prdc

    found = compute_prdc(real, fake, nearest_k=3)
    return found["precision"], found["recall"]


def fidelity_kid(fake, real):
    from torch_fidelity.metric_kid import kid_features_to_metric

    found = kid_features_to_metric(*map(torch.from_numpy, (fake, real)), verbose=False)
    return [found["kernel_inception_distance_mean"]]


def copies(fake, real):
    """Its time hardly depends on the pictures, and no peer has it."""
    from fidfleet.metrics.copy_search import find_copies

    shape = 2, len(fake), 32, 32, 3
    pictures = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    return [find_copies(*pictures, "cpu").copied.mean()]


TOOLS = {
    "Precision and recall: fidfleet": lambda *sets: ours(*sets, ["precision", "recall"]),
    "Precision and recall: torch-fidelity": fidelity_overlap,
    "Precision and recall: prdc": prdc,
    "KID: fidfleet": lambda *sets: ours(*sets, ["kid"]),
    "KID: torch-fidelity": fidelity_kid,
    "Copies: fidfleet": copies,
}


def measure(tool: str, count: int) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_GB << 30,) * 2)
    chosen = np.random.RandomState(0).permutation(50_000)[:count]
    sets = [features("inception", name)[chosen] for name in ("generated", "train")]
    with contextlib.redirect_stdout(io.StringIO()):
        TOOLS[tool](*(each[:1000] for each in sets))  # so that no import is timed
        start = time.perf_counter()
        values = TOOLS[tool](*sets)
    print(json.dumps([time.perf_counter() - start, *map(float, values)]))


def compare(count: int) -> None:
    rows, own = [["Tool", "Seconds", "Times ours", "Peak MB", "Values"]], 0.0
    for tool in TOOLS:
        try:
            done = harness.run([sys.executable, __file__, "--one", tool, count])
        except RuntimeError as error:
            if "allocate" not in str(error):
                raise
            rows.append([tool, f"needs over {MEMORY_GB} GB", "", "", ""])
            continue
        seconds, *values = json.loads(done.output)
        own = seconds if tool.endswith("fidfleet") else own
        text = ", ".join(f"{value:.7g}" for value in values)
        print(f"{tool}: {seconds:.1f} s", file=sys.stderr)
        rows.append([tool, seconds, seconds / own, round(done.megabytes), text])
    harness.table(f"{count:,} × {count:,}", rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        measure(sys.argv[2], int(sys.argv[3]))
    else:
        for count in map(int, sys.argv[1:] or (5000, 50_000)):
            compare(count)
