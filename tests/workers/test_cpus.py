import os

import pytest
import scipy.linalg
from threadpoolctl import threadpool_info, threadpool_limits

import fidfleet
from fidfleet_workers.runtime.cpus import usable_cpus
from making import pictures, write_files


@pytest.mark.parametrize(
    ("files", "variables", "expected"),
    [
        ({"cpu.max": "max 100000\n"}, {}, 64),
        ({"cpu.max": "250000 100000\n"}, {}, 3),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, {}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, {}, 64),
        ({}, {"SLURM_CPUS_PER_TASK": "6"}, 6),
    ],
)
def test_quotas_are_respected(tmp_path, monkeypatch, files, variables, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    for name in ("SLURM_CPUS_PER_TASK", "OMP_NUM_THREADS"):
        monkeypatch.setenv(name, variables.get(name, ""))
    assert usable_cpus(write_files(tmp_path, files)) == expected


def test_the_reduce_keeps_to_slurms_allocation(monkeypatch):
    seen, factor = set(), scipy.linalg.lapack.dpstrf

    def watched(matrix):
        seen.update(p["num_threads"] for p in threadpool_info() if p["user_api"] == "blas")
        return factor(matrix)

    monkeypatch.setattr(scipy.linalg.lapack, "dpstrf", watched)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    with threadpool_limits(2, "blas"):
        fidfleet.score(generator="scripted:load", n=4, reference=pictures(4))
    assert seen == {1}
