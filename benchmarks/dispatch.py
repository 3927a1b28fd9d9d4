"""1,000 simulated workers and 500 jobs, under real dispatchers, Celery messages and Redis.

    python benchmarks/dispatch.py [busy | commands]

`busy` keeps its store in a folder, with 20 ms added to each request. `commands` uses a real S3
server, behind a relay that adds the same and counts the requests.
"""

import base64
import json
import multiprocessing
import os
import random
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil

import harness

import servers
from cluster import until
from fidfleet.config.option_sets import RUN
from fidfleet.dispatch.dispatcher import Dispatcher
from fidfleet.metrics.registry import find_metric
from fidfleet.plan.generated import with_count
from fidfleet.plan.job import assemble_job
from fidfleet.workspace import Workspace
from fidfleet_storage import FORMAT, VERSION
from fidfleet_storage.backends.retrying import RetryingStore
from fidfleet_storage.backends.store import open_store
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.prefetch import prefetch_map
from fidfleet_storage.records.job import Submission
from fidfleet_storage.records.sets import Generator, ImageSet, Output
from fidfleet_workers.fleet.state import Lease, Report, Task, WorkerInfo
from fidfleet_workers.networks.protocols import find_protocol
from relay import Relay

WORKERS, JOBS, SHARDS, SHARD_SECONDS, REQUEST_SECONDS = 1000, 500, 100, 10, 0.02
PROTOCOL = find_protocol("tiny").pin()
spawn = multiprocessing.get_context("spawn")


def open_jobs(workspace: Workspace, shards: int) -> None:
    def generated(seed: int, count: int) -> ImageSet:
        return with_count(
            ImageSet("", "g", "generated", (), Generator("g:load", seed)), count, 1000
        )

    def open_job(seed: int) -> None:
        sets = generated(seed, 1000 * shards), generated(0, 2000)
        job = assemble_job([PROTOCOL], [find_metric("fid")], *sets, thumbnails=False)
        workspace.log.record_job(job)
        workspace.log.open(job.id, Submission(time.time(), "default", 0, 3600, None, 0))

    list(prefetch_map(open_job, range(1, JOBS + 1), 4))


def dispatch(settings: dict) -> None:
    delayed = RetryingStore(
        open_store(settings["store"]), lambda call: time.sleep(REQUEST_SECONDS) or call()
    )
    Dispatcher(Workspace(RUN.parse(settings), delayed)).run(threading.Event())


def work(settings: dict, count: int, busy, repeated) -> None:
    """Play `count` workers in one loop. Each announces itself and renews once a second.

    A task starts with four requests to the store, which do not count as busy.
    """
    workspace = Workspace(RUN.parse(settings))
    broker, names = workspace.broker, [f"worker-{number:04d}" for number in range(count)]
    beats = {name: time.monotonic() + random.random() for name in names}
    running: dict[str, tuple[Lease, float, float]] = {}

    def path_of(task: Task) -> Path:
        return Path(settings["store"], keys.output(task.id, Output("partial", PROTOCOL.id)))

    while True:
        now = time.monotonic()
        for name in (name for name in names if now > beats[name]):
            beats[name] = now + 1
            broker.announce(WorkerInfo(name, ("default",), "simulated", FORMAT, VERSION))
            if name in running:
                lease, start, end = running[name]
                images = int(1000 * min(1, max(0, now - start) / (end - start)))
                broker.renew(replace(lease, seconds=now - start, images=images))
        for name in [name for name, (_, _, end) in running.items() if now > end]:
            lease, start, end = running.pop(name)
            if not settings["store"].startswith("s3://"):
                repeated.value += path_of(lease.task).exists()
                path_of(lease.task).parent.mkdir(parents=True, exist_ok=True)
                path_of(lease.task).touch()
            broker.report(Report(replace(lease, seconds=end - start, images=1000), True))
        idle, pipeline = [name for name in names if name not in running], broker._redis.pipeline()
        for name in idle:
            pipeline.rpop(broker.inbox(name))
        for name, message in zip(idle, pipeline.execute(), strict=True):
            if message:
                arguments = json.loads(base64.b64decode(json.loads(message)["body"]))[1]
                lease = Lease(documents.from_json(Task, arguments["task"]), name)
                if not broker.claim(lease):
                    continue
                if path_of(lease.task).exists():
                    broker.report(Report(lease, True))
                else:
                    start = time.monotonic() + 4 * REQUEST_SECONDS
                    running[name] = lease, start, start + SHARD_SECONDS * random.uniform(0.8, 1.2)
        now = time.monotonic()
        busy.value = sum(start <= now <= end for _, start, end in running.values()) / count
        time.sleep(0.02)


@contextmanager
def process(target, *arguments):
    started = spawn.Process(target=target, args=arguments, daemon=True)
    started.start()
    try:
        yield started
    finally:
        started.kill()
        started.join()


def watch(busy, seconds: float) -> np.ndarray:
    """Return the busy share in each of the next `seconds`."""
    readings = [time.sleep(0.1) or busy.value for _ in range(10 * seconds)]
    return np.reshape(readings, (-1, 10)).mean(axis=1)


def recovery(shares: np.ndarray) -> str:
    low = np.flatnonzero(shares < 0.9)
    return f"{low[-1] + 1 if len(low) else 0} s (lowest {shares.min():.0%})"


def measure_busy(folder: Path, redis: servers.Redis, dispatchers: int) -> list[object]:
    settings = {"store": str(folder / f"store-{dispatchers}"), "broker": redis.url}
    open_jobs(Workspace.connect(RUN.parse(settings)), SHARDS)
    busy, repeated = spawn.Value("d", 0), spawn.Value("i", 0)
    with ExitStack() as running:
        running.enter_context(process(work, settings, WORKERS, busy, repeated))
        until(lambda: len(Workspace(RUN.parse(settings)).broker.fleet().workers) == WORKERS)
        started = [running.enter_context(process(dispatch, settings)) for _ in range(dispatchers)]
        start = recovery(watch(busy, 40))
        leader = max(map(psutil.Process, (p.pid for p in started)), key=lambda p: p.cpu_times()[0])
        leader.cpu_percent()
        steady = f"{watch(busy, 40).mean():.1%}"
        cost = f"{leader.cpu_percent():.0f}% of a core, {leader.memory_info().rss >> 20} MB"
        leader.kill()
        running.enter_context(process(dispatch, settings))  # as its supervisor would
        killed = recovery(watch(busy, 60))
        redis.client.flushall()
        wiped = recovery(watch(busy, 60))
    return [dispatchers, start, steady, killed, wiped, cost, repeated.value]


def measure_commands(folder: Path, redis: servers.Redis, s3: servers.S3) -> None:
    os.environ.update(s3.environment, FIDFLEET_PROTOCOL="tiny", FIDFLEET_BROKER=redis.url)
    np.save(reference := folder / "reference.npy", np.zeros((50, 8, 8, 3), np.uint8))
    rows: list[list[object]] = [["Command", "Seconds", "Store requests"]]
    with closing(Relay(s3.port)) as own, closing(Relay(s3.port)) as others:
        own.delay = others.delay = REQUEST_SECONDS

        def start(words: str, store: str, relay: Relay) -> subprocess.Popen:
            variables = {"FIDFLEET_STORE": store, "AWS_ENDPOINT_URL": relay.url}
            command = [*harness.FIDFLEET, *words.split()]
            return subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.DEVNULL)

        def measure(title: str, words: str, store: str, wait=lambda: None) -> None:
            began, before, command = time.monotonic(), len(own.requests), start(words, store, own)
            wait()
            ended = time.monotonic()
            assert command.wait() == 0
            ended = ended if wait.__name__ == "first_shard" else time.monotonic()
            rows.append([title, ended - began, len(own.requests) - before])

        @contextmanager
        def orchestrator(store: str):
            with start("orchestrator", store, others) as started:
                try:
                    until(Workspace(RUN.parse({"store": store})).broker.has_dispatcher)
                    yield
                finally:
                    started.kill()

        store = f"s3://{s3.bucket}/many"
        workspace = Workspace.connect(RUN.parse({"store": store}))
        open_jobs(workspace, 20)
        measure("`status`, 500 open jobs, no dispatcher", "status", store)
        with orchestrator(store):
            until(lambda: sum('"default"' in t for t in workspace.broker.summary().values()) > JOBS)
            measure("`status`, 500 open jobs", "status", store)
        score = f"score --generator scripted:load --reference {reference} --shard-size 100 --detach"
        measure("Submitting 5,000 shards", f"{score} -n 500000", store)

        settings = {"store": (store := f"s3://{s3.bucket}/large")}
        broker = Workspace.connect(RUN.parse(settings)).broker

        def first_shard() -> None:
            until(lambda: "Started" in log.read_text())

        log, words = folder / "worker.log", "worker --device cpu --allow-generator scripted"
        variables = os.environ | {"FIDFLEET_STORE": store, "AWS_ENDPOINT_URL": others.url}
        with (
            orchestrator(store),
            log.open("w") as errors,
            subprocess.Popen(
                [*harness.FIDFLEET, *words.split()], env=variables, stderr=errors
            ) as w,
        ):
            try:
                until(lambda: broker.fleet().workers)
                title = "50,000 shards, until a real worker starts the first"
                measure(title, f"{score} -n 5000000", store, first_shard)
            finally:
                with suppress(ProcessLookupError):
                    w.terminate()
    harness.table("Commands, on S3", rows)


def main(parts: list[str]) -> None:
    with harness.workspace() as folder, harness.local_servers(folder) as (redis, s3):
        if "commands" in parts:
            measure_commands(folder, redis, s3)
        if "busy" in parts:
            s3.kill()
            header = ["Dispatchers", "Start to 90%", "Busy", "Leader killed", "Redis wiped"]
            header += ["The leader uses", "Shards made twice"]
            rows = [measure_busy(folder, redis, dispatchers) for dispatchers in (1, 8)]
            harness.table(f"{WORKERS:,} workers and {JOBS} jobs", [header, *rows])


if __name__ == "__main__":
    main(sys.argv[1:] or ["commands", "busy"])
