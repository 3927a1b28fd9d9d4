"""Times each precision on a device, and finds how far it moves a score."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from fidfleet.admin.gpu_check.agreement import OpenRig, describe_way
from fidfleet.metrics.frechet import Factored, distance
from fidfleet_storage.moments import Moments
from fidfleet_workers.networks import probe
from fidfleet_workers.shard.earlier_samples import relative_error

MAX_COUNT = 5000
_SECONDS = 10  # for one set in float32, which keeps the whole check under five minutes
_DISTINCT_FILES = 50
_GPU_WAYS = ("auto", True), ("float16", False), ("float16", True)


@dataclass(frozen=True)
class Timing:
    """One way of running the network. The rates are in images a second, to stored partials.

    Attributes:
        error: The relative error of its features, against float32's on the same device.
        fid: Of `count` made-up images against as many others, whose features are exact.
        moved_by: Its FID minus float32's.
    """

    way: str
    used_tf32: bool
    count: int
    array_rate: float
    png_rate: float
    dcgan_rate: float
    error: float
    fid: float
    moved_by: float


def time_precisions(
    device: str, open_rig: OpenRig, folder: Path, count: int | None
) -> Iterator[Timing]:
    """Yield float32's timing and then the others'. By default `count` suits the device's speed."""
    is_gpu = device.startswith("cuda")
    warm_up = _made_up(250 if is_gpu else 8, seed=0)
    with closing(open_rig(device, "float32", False)) as rig:
        rig.features(warm_up)
        rate = len(warm_up) / _timed(partial(rig.features, warm_up))[0]
        count = count or max(len(warm_up), min(int(rate * _SECONDS), MAX_COUNT))
        reference = _fitted(rig.features(_made_up(count, seed=1)))
    # Dimmer than the reference, so that the score is like that of a good model and not zero.
    samples, files = (_made_up(count, seed=2) * 0.9).astype(np.uint8), _files(folder, count)
    exact: tuple[np.ndarray, float] | None = None
    for precision, graphs in (("float32", False), ("auto", False), *(_GPU_WAYS if is_gpu else ())):
        with closing(open_rig(device, precision, graphs)) as rig:
            rig.dcgan_features(len(warm_up))  # loads both models, and captures any graph
            seconds, rows = _timed(partial(rig.features, samples))
            others = partial(rig.features, files), partial(rig.dcgan_features, count)
            png, dcgan = (count / _timed(each)[0] for each in others)
        fid = distance(_fitted(rows), reference).value
        exact = exact or (rows, fid)
        rates, moved = (
            (count / seconds, png, dcgan),
            (relative_error(rows, exact[0]), fid, fid - exact[1]),
        )
        yield Timing(describe_way(precision, graphs), rig.used_tf32, count, *rates, *moved)


def _made_up(count: int, seed: int, side: int = 32) -> np.ndarray:
    return probe.images(count, side, seed).permute(0, 2, 3, 1).contiguous().numpy()


def _files(folder: Path, count: int) -> Path:
    """Fill a new folder with PNG files of 256 pixels. Most are links, which are quicker to make."""
    (folder := folder / "png").mkdir()
    distinct = _made_up(min(count, _DISTINCT_FILES), seed=3, side=256)
    for index in range(count):
        if index < len(distinct):
            Image.fromarray(distinct[index]).save(folder / f"{index}.png")
        else:
            os.link(folder / f"{index % len(distinct)}.png", folder / f"{index}.png")
    return folder


def _fitted(rows: np.ndarray) -> Factored:
    return Factored.of(Moments.of(rows).gaussian())


def _timed(extract: Callable[[], np.ndarray]) -> tuple[float, np.ndarray]:
    start = time.perf_counter()
    rows = extract()
    return time.perf_counter() - start, rows
