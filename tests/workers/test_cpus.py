import os

import pytest

from fidfleet_workers.cpus import usable_cpus
from making import write_files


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
