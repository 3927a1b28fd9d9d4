"""Writes a tiny store with one of every kind of object: python write_store.py FORMAT

Run it once for each new storage format, with tests/support on PYTHONPATH. Never replace an
archive that has been released.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

from fidfleet_storage.backends.local import LocalStore
from fidfleet_storage.records.job import Submission
from fidfleet_storage.repositories.joblog import JobLog
from making import pictures, write_files
from oracles import tiny_features

WATCH = """[[watch]]
name = "run"
checkpoints = "run/*"
generator = "scripted:load"
reference = "real"
samples = 8
settle_seconds = 0
"""
COMMANDS = """reference add real real.npy --shard-size 8
reference import theirs stats.npz --protocol tiny
board create board --reference real -n 8
board submit board fake.npy --name kept
board submit board fake.npy --name gone
board withdraw board gone
nightly --once"""


def main(archive):
    np.save("real.npy", pictures(12, seed=1))
    np.save("fake.npy", pictures(8))
    features = tiny_features(pictures(12, seed=1))
    np.savez("stats.npz", mu=features.mean(0), sigma=np.cov(features.T))
    write_files(Path(), {"fidfleet.toml": WATCH, "run/step-5.txt": "0.5", "run/step-6.txt": "nan"})
    os.environ.update(FIDFLEET_STORE="store", FIDFLEET_CACHE="cache", FIDFLEET_PROTOCOL="tiny")
    for line in COMMANDS.splitlines():
        subprocess.run([sys.executable, "-m", "fidfleet", *line.split()])
    store = LocalStore(Path("store"))
    jobs = {key.split("/")[2]: key for key in store.keys("v1/jobs/")}
    (unfinished,) = [job for job, last in jobs.items() if not last.endswith("result.json")]
    log = JobLog(store)
    log.record(log.open(unfinished, Submission(0, "default", 0, 60, None, 0)), "failed", "Broken.")
    for path in Path("store").rglob("*.json"):
        assert str(Path(__file__).parent.parent) not in path.read_text(), (
            f"{path} names this machine"
        )
    with tarfile.open(archive, "w:xz") as packed:
        packed.add("store")


if __name__ == "__main__":
    target = Path(__file__).absolute().with_name(f"format-{sys.argv[1]}.tar.xz")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(target)
