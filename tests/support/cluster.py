"""Real fidfleet processes around a real Redis and S3 server."""

import json
import os
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from fidfleet.config.option_sets import RUN
from fidfleet.workspace import Workspace
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.records.job import Event

SUPPORT = Path(__file__).parent
COMMAND = [sys.executable, "-m", "fidfleet"]


def until(condition, seconds=90):
    """Wait for something that must happen. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return outcome


class Process(subprocess.Popen):
    def __init__(self, arguments, folder, log, environment):
        self.log = log
        with log.open("w") as errors:
            super().__init__(
                [*COMMAND, *map(str, arguments)],
                cwd=folder,
                env=os.environ | environment,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )

    def said(self):
        return self.log.read_text()

    def result(self):
        output = self.communicate(timeout=240)[0]
        assert self.returncode == 0, self.said()
        return json.loads(output)

    def family(self):
        with suppress(psutil.NoSuchProcess):
            if self.poll() is None:
                parent = psutil.Process(self.pid)
                return [parent, *parent.children(recursive=True)]
        return []

    def signal_all(self, number):
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)


class Cluster:
    """Each worker has a folder and a cache of its own, so that no disk is shared."""

    def __init__(self, folder, redis, s3, store=None):
        self.folder, self.redis, self.processes = folder, redis, []
        self.script = folder / "script"
        self.script.mkdir(parents=True)
        self.settings = {
            "store": store or f"s3://{s3.bucket}/{uuid.uuid4().hex}",
            "broker": redis.url,
        }
        self.environment = s3.environment | {
            "FIDFLEET_STORE": self.settings["store"],
            "FIDFLEET_BROKER": redis.url,
            "FIDFLEET_LEASE_SECONDS": "5",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(SUPPORT), os.getenv("PYTHONPATH")])),
            "SCRIPT": str(self.script),
            "OMP_NUM_THREADS": "1",
        }
        os.environ.update(s3.environment)
        self.workspace = Workspace.connect(RUN.parse(self.settings))

    def start(self, *arguments, folder=None, environment=None):
        log = self.folder / f"{len(self.processes)}-{arguments[0]}.log"
        process = Process(arguments, folder, log, self.environment | (environment or {}))
        self.processes.append(process)
        return process

    def worker(self, *options, environment=None, folder=None):
        home = self.folder / f"node-{len(self.processes)}"
        home.mkdir()
        own = {"FIDFLEET_CACHE": str(home / "cache")} | (environment or {})
        arguments = "worker", "--device", "cpu", "--allow-generator", "scripted", *options
        return self.start(*arguments, folder=folder or home, environment=own)

    def workers(self, count, *options):
        before = len(self.fleet().workers)
        started = [self.worker(*options) for _ in range(count)]
        until(lambda: len(self.fleet().workers) >= before + count)
        return started

    def fleet(self):
        return self.workspace.broker.fleet()

    def lines(self, name):
        """What the scripted generator has noted, each line split and led by a process id."""
        path = self.script / name
        return [line.split() for line in path.read_text().splitlines()] if path.exists() else []

    def starts(self, sample):
        """The processes that have begun the batch that starts at `sample`."""
        return [int(line[0]) for line in self.lines("batches") if line[1] == str(sample)]

    def owner(self, child):
        return next(p for p in self.processes if child in [each.pid for each in p.family()])

    def events(self, job):
        store, latest = self.workspace.store, self.workspace.log.latest_round(job)
        return [documents.read(store, key, Event) for key in store.keys(keys.events(latest))]

    def close(self):
        for process in self.processes:
            process.signal_all(9)
            process.wait()
            process.stdout.close()


def fid(process):
    return process.result()["metrics"]["fid"]["value"]
