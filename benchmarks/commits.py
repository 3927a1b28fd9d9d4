"""Runs a command under an earlier commit of this repository, and under this checkout."""

import os
import resource
import subprocess
import time
import uuid
from pathlib import Path
from typing import NamedTuple

import harness

PACKAGES = "orchestrator", "workers", "storage"


class Timed(NamedTuple):
    output: str
    seconds: float
    cpu: float


class Commits:
    """`roots` has the folder of the earlier commit, and then this checkout's."""

    def __init__(self, against: str, folder: Path) -> None:
        (earlier := folder / "earlier").mkdir()
        archive = subprocess.check_output(["git", "archive", against], cwd=harness.ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        self.folder, self.roots = folder, (earlier, harness.ROOT)

    def run(self, root: Path, *command: object, store: str | None = None) -> Timed:
        """Each commit has its own `store` of a name. Without a name, it gets a new one."""
        path = os.pathsep.join([*(str(root / each) for each in PACKAGES), os.environ["PYTHONPATH"]])
        own = self.folder / f"store-{self.roots.index(root)}-{store or uuid.uuid4().hex}"
        environment = os.environ | {"PYTHONPATH": path, "FIDFLEET_STORE": str(own)}
        cpu, start = _cpu_seconds(), time.perf_counter()
        done = subprocess.run(
            list(map(str, command)),
            env=environment,
            cwd=self.folder,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise RuntimeError(done.stderr[-3000:])
        return Timed(done.stdout, time.perf_counter() - start, _cpu_seconds() - cpu)


def _cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
