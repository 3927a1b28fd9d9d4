"""How many cores this process may really use."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from threadpoolctl import ThreadpoolController


def usable_cpus(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The least of the affinity mask, Slurm's allocation, OpenMP's setting and a cgroup quota.

    A container sees all of its host's cores, and is throttled if it starts a thread for each.
    """
    has_mask = hasattr(os, "sched_getaffinity")
    limits = [len(os.sched_getaffinity(0)) if has_mask else os.cpu_count() or 1]
    for name in ("SLURM_CPUS_PER_TASK", "OMP_NUM_THREADS"):
        if os.environ.get(name, "").isdecimal():
            limits.append(int(os.environ[name]))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if all((cgroups / name).exists() for name in files):
            quota, period = " ".join((cgroups / name).read_text() for name in files).split()
            if quota.isdecimal():  # no quota reads "max" or "-1"
                limits.append(math.ceil(int(quota) / int(period)))
    return max(1, min(limits))


@contextmanager
def blas_threads() -> Iterator[None]:
    """Keep NumPy and SciPy within `usable_cpus`. By themselves they heed only the affinity mask."""
    libraries = ThreadpoolController().select(user_api="blas")
    most = min([usable_cpus(), *(each["num_threads"] for each in libraries.info())])
    with libraries.limit(limits=most):
        yield
