"""Finds how many CPU cores this process may use, and limits BLAS threads to that number."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from threadpoolctl import ThreadpoolController

from fidfleet_storage.prefetch import prefetch_map

A = TypeVar("A")
B = TypeVar("B")


def usable_cpus(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """Count the CPU cores that this process may use.

    This is the smallest of the affinity mask, Slurm's allocation, `OMP_NUM_THREADS` and the cgroup
    quota, which is read from the mount point `cgroups`. The quota matters because a container sees
    all of its host's cores, and is throttled if it starts a thread for each.
    """
    has_mask = hasattr(os, "sched_getaffinity")
    limits = [len(os.sched_getaffinity(0)) if has_mask else os.cpu_count() or 1]
    for name in ("SLURM_CPUS_PER_TASK", "OMP_NUM_THREADS"):
        if os.environ.get(name, "").isdecimal():
            limits.append(int(os.environ[name]))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if all((cgroups / name).exists() for name in files):
            quota, period = " ".join((cgroups / name).read_text() for name in files).split()
            if quota.isdecimal():  # an unlimited quota is written as "max" or "-1"
                limits.append(math.ceil(int(quota) / int(period)))
    return max(1, min(limits))


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit NumPy's and SciPy's BLAS threads to `usable_cpus` inside the block.

    By default they respect the affinity mask, but not Slurm's allocation or a cgroup quota.
    """
    libraries = ThreadpoolController().select(user_api="blas")
    threads = min([usable_cpus(), *(each["num_threads"] for each in libraries.info())])
    with libraries.limit(limits=threads):
        yield


def map_on_cores(function: Callable[[A], B], items: Iterable[A], most: int = 64) -> list[B]:
    """Like `map`, with one call on each core, or with `most` calls that share them out.

    For many matrices of a few thousand rows, that is faster than sharing each among the cores.
    """
    cores = usable_cpus()
    calls = min(cores, most)
    with ThreadpoolController().limit(limits=cores // calls, user_api="blas"):
        return list(prefetch_map(function, items, calls))
