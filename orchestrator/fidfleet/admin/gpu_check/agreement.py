"""Compares what a device computes with what the CPU does."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import get_args

import numpy as np
import torch

from fidfleet.admin.gpu_check.rig import Rig
from fidfleet.metrics.neighbours import nearest_within
from fidfleet_workers.networks import probe
from fidfleet_workers.networks.protocols import Resize
from fidfleet_workers.networks.resize import resize
from fidfleet_workers.shard.earlier_samples import FEATURE_TOLERANCE, relative_error
from fidfleet_workers.shard.thumbnails import thumbnails

OpenRig = Callable[[str, str, bool], Rig]
"""Takes a device, a precision, and whether to use CUDA graphs."""

_EXACT = 1e-4  # far above float32's rounding, and far below TF32's


@dataclass(frozen=True)
class Agreement:
    """How far one result on the device is from the CPU's, as a relative error."""

    what: str
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        """Whether the error is within its limit. NaN is not."""
        return self.error <= self.limit


def compare_with_cpu(device: str, open_rig: OpenRig) -> Iterator[Agreement]:
    """Run each step of a score on a few images, on both."""

    def both(function: Callable[[torch.Tensor], torch.Tensor], given: torch.Tensor) -> float:
        found, expected = (function(given.to(d)).cpu().double().numpy() for d in (device, "cpu"))
        return relative_error(found, expected)

    images = probe.images(8, seed=1)
    sizes = images[:2, :, :32, :32], images[:2].repeat(1, 1, 3, 4)[..., :611, :1013]
    errors = [both(partial(resize, method=m, size=299), s) for m in get_args(Resize) for s in sizes]
    yield Agreement("Every resize", float(np.max(errors)), _EXACT)
    yield Agreement("Thumbnails", both(lambda each: thumbnails([each]), images), 10 * _EXACT)
    rows = torch.from_numpy(np.random.RandomState(0).rand(3000, 64).astype(np.float32))
    yield Agreement("Nearest neighbours", both(lambda r: nearest_within(r, 3), rows), _EXACT)

    pixels = images.permute(0, 2, 3, 1).numpy()
    with closing(open_rig("cpu", "float32", False)) as cpu:
        expected, samples = cpu.features(pixels), cpu.dcgan_features(8)
    with closing(open_rig(device, "float32", False)) as exact:
        error = relative_error(exact.dcgan_features(8), samples)
        yield Agreement("dcgan's samples", error, FEATURE_TOLERANCE)
    for precision, limit in (("float32", _EXACT), ("auto", probe.MAX_ERROR)):
        for graphs in (False, True) if device.startswith("cuda") else (False,):
            with closing(open_rig(device, precision, graphs)) as rig:
                error = relative_error(rig.features(pixels), expected)
            yield Agreement(f"Features, {describe_way(precision, graphs)}", error, limit)


def describe_way(precision: str, cuda_graphs: bool) -> str:
    """Name a way of running the network."""
    return precision + " with CUDA graphs" * cuda_graphs
