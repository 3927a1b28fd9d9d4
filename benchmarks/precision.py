"""What `--precision auto` does to the number, with TF32's rounding simulated on a CPU.

    python benchmarks/precision.py [--count N] [inception] [dinov2]

CIFAR-10's test images are scored against its training images, whose features are always exact.
For 5,000 + 5,000 images on two cores, Inception takes about 20 minutes, and DINOv2 (small) longer.
"""

import argparse
import contextlib
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

import harness

from fidfleet.metrics.frechet import Factored, distance
from fidfleet_storage.moments import Moments
from fidfleet_workers.networks import dinov2, inception
from fidfleet_workers.networks.extractor import Extractor
from fidfleet_workers.networks.protocols import find_protocol
from fidfleet_workers.runtime.cpus import usable_cpus
from simulated_tf32 import simulated_tf32

PROTOCOLS = {"inception": "torchvision", "dinov2": "dinov2"}
EVERY_LAYER = "TF32 in every layer"


def extract(
    protocol: str, weights: Path, folder: Path, way: str
) -> tuple[np.ndarray, float | None]:
    """Return a folder's features, and the probe's error."""
    torch.set_num_threads(1)
    with contextlib.ExitStack() as stack:
        if way != "float32":
            stack.enter_context(simulated_tf32())
        if way == EVERY_LAYER:
            stack.enter_context(mock.patch("fidfleet_workers.networks.probe.MAX_ERROR", 1))
            for module in (inception, dinov2):
                stack.enter_context(
                    mock.patch.object(module, "full_precision", contextlib.nullcontext)
                )
        extractor = Extractor(find_protocol(protocol), weights, torch.device("cpu"), "auto")
        assert extractor.uses_tf32 == (way != "float32"), extractor.probe_error
        pixels = np.stack([Image.open(path).convert("RGB") for path in sorted(folder.iterdir())])
        batches = torch.from_numpy(pixels).permute(0, 3, 1, 2).split(2)
        rows = np.stack([row for each in batches for row in extractor([each])["features"].tolist()])
    return rows, extractor.probe_error


def measure(network: str, count: int, folder: Path) -> None:
    if network == "dinov2":
        from huggingface_hub import hf_hub_download

        weights = Path(hf_hub_download("facebook/dinov2-small", "model.safetensors"))
    else:
        weights = harness.real_weights()
    ways = "float32", "auto", EVERY_LAYER
    runs = [(folder / "train", "float32"), *((folder / "test", way) for way in ways)]
    with ProcessPoolExecutor(usable_cpus(), get_context("spawn")) as pool:
        started = [pool.submit(extract, PROTOCOLS[network], weights, *run) for run in runs[::-1]]
        (reference, _), *samples = (each.result() for each in started[::-1])
    fitted = [Factored.of(Moments.of(rows).gaussian()) for rows, _ in [(reference, 0), *samples]]
    scores, exact = [distance(each, fitted[0]).value for each in fitted[1:]], samples[0][0]
    rows = [["Arithmetic", "Error of features", "Of the probe's", "Score", "Moved by"]]
    for way, (features, probe_error), score in zip(ways, samples, scores, strict=True):
        error = np.linalg.norm(features - exact) / np.linalg.norm(exact)
        figures = f"{error:.1e}", f"{probe_error or 0:.1e}", f"{score:.4f}"
        rows.append([way, *figures, f"{score - scores[0]:+.4f}"])
    harness.table(f"{network}, {count:,} + {count:,} CIFAR-10 images", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(PROTOCOLS))
    parser.add_argument("--count", type=int, default=5000, help="images in each set")
    arguments = parser.parse_args()
    with harness.workspace() as folder:
        for split in ("train", "test"):
            harness.cifar_folder(split, arguments.count, folder / split)
        for network in arguments.networks:
            measure(network, arguments.count, folder)
