"""Twenty jobs through at least 200 seeded faults, and the time to recover from a killed worker.

    python benchmarks/chaos.py [SEED]

The seed fixes the order of faults; where each one lands depends on timing.
"""

import os
import random
import signal
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import harness

import fidfleet
from cluster import Cluster, Process, until
from fidfleet_workers.fleet.app import celery_app, send
from relay import Relay

JOBS, FAULTS, WORKERS = 20, 200, 4


class Chaos:
    """Each fault says whether it found something to strike."""

    def __init__(self, cluster: Cluster, relay: Relay, seed: int) -> None:
        self.cluster, self.relay, self.random = cluster, relay, random.Random(seed)
        self.links: dict[Process, tuple[Relay, Relay]] = {}
        self.workers = [self._start("worker") for _ in range(WORKERS)]
        self.orchestrators = [self._start("orchestrator") for _ in range(2)]
        until(lambda: len(cluster.fleet().workers) == WORKERS)
        self.app = celery_app(cluster.redis.url)
        self.weights = {
            self.kill_child: 2,
            self.kill_worker: 1,
            self.stop_worker: 1,
            self.freeze_worker: 1,
            self.kill_orchestrator: 1,
            self.wipe_redis: 2,
            self.restart_redis: 1,
            self.spoil_s3: 2,
            self.partition_from_s3: 2,
            self.partition_from_redis: 2,
            self.expire_credentials: 2,
            self.repeat_message: 3,
            self.damage_output: 3,
        }

    def strike(self) -> str | None:
        (fault,) = self.random.choices(list(self.weights), list(self.weights.values()))
        with suppress(fidfleet.FidfleetError, psutil.NoSuchProcess):
            return fault.__name__ if fault() else None
        return None

    def kill_child(self) -> bool:
        children = self.random.choice(self.workers).family()[1:]
        for child in children:
            child.kill()
        return bool(children)

    def kill_worker(self) -> bool:
        self._replace_worker().signal_all(signal.SIGKILL)
        return True

    def stop_worker(self) -> bool:
        self._replace_worker().terminate()
        return True

    def freeze_worker(self) -> bool:
        worker = self.random.choice(self.workers)
        worker.signal_all(signal.SIGSTOP)
        threading.Timer(self.random.uniform(1, 6), worker.signal_all, [signal.SIGCONT]).start()
        return True

    def kill_orchestrator(self) -> bool:
        self.orchestrators.pop(self.random.randrange(2)).kill()
        self.orchestrators.append(self._start("orchestrator"))
        return True

    def wipe_redis(self) -> bool:
        return self.cluster.redis.client.flushall()

    def restart_redis(self) -> bool:
        self.cluster.redis.kill()
        time.sleep(self.random.uniform(0, 1))
        self.cluster.redis.start()
        return True

    def spoil_s3(self) -> bool:
        self.relay.mode = self.random.choice(["dropping", "throttling"])
        time.sleep(self.random.uniform(0.2, 1.5))
        self.relay.mode = "up"
        return True

    def partition_from_s3(self) -> bool:
        return self._break_link(0, "silent")

    def partition_from_redis(self) -> bool:
        return self._break_link(1, "silent")

    def expire_credentials(self) -> bool:
        return self._break_link(0, "forbidden")

    def repeat_message(self) -> bool:
        fleet = self.cluster.fleet()
        tasks = [task for worker in fleet.workers for task in worker.tasks]
        if tasks:
            worker = self.random.choice(fleet.workers).name
            send(self.app, self.cluster.workspace.broker, worker, self.random.choice(tasks), 60)
        return bool(tasks)

    def damage_output(self) -> bool:
        """Of a job that is still open, so that the reducer will meet it."""
        from fidfleet.results.finished import find_job

        store, rounds = self.cluster.workspace.store, self.cluster.workspace.log.open_rounds()
        for each in self.random.sample(rounds, len(rounds)):
            shard = self.random.choice(find_job(store, each.job).samples.shards)
            for key in store.keys(f"v1/shards/{shard.id}/partial"):
                data = store.get(key)
                store.delete(key)
                if self.random.random() < 0.7:
                    store.create(key, data[: self.random.randrange(len(data))])
                return True
        return False

    def supervise(self) -> None:
        """As systemd would: a process that began during an outage has refused to start."""
        self.workers = [p if p.poll() is None else self._start("worker") for p in self.workers]
        self.orchestrators = [
            p if p.poll() is None else self._start("orchestrator") for p in self.orchestrators
        ]

    def _start(self, command: str) -> Process:
        """Give each process its own links to S3 and to Redis, which can be cut for it alone."""
        redis = self.cluster.redis
        links = Relay(self.relay.server_address[1]), Relay(redis.port)
        broker = redis.url.replace(f":{redis.port}/", f":{links[1].server_address[1]}/")
        own = {"AWS_ENDPOINT_URL": links[0].url, "FIDFLEET_BROKER": broker}
        if command == "worker":
            process = self.cluster.worker(environment=own)
        else:
            process = self.cluster.start(command, environment=own)
        self.links[process] = links
        return process

    def _break_link(self, which: int, mode: str) -> bool:
        link = self.links[self.random.choice(self.workers + self.orchestrators)][which]
        if link.mode != "up":
            return False
        link.mode = mode
        threading.Timer(self.random.uniform(2, 20), setattr, [link, "mode", "up"]).start()
        return True

    def _replace_worker(self) -> Process:
        self.workers.append(self._start("worker"))
        return self.workers.pop(self.random.randrange(WORKERS))


def chaos(cluster: Cluster, relay: Relay, request: dict, seed: int) -> bool:
    requests = [
        request | dict(n=100, options={"shift": i / JOBS, "seconds": 0.3}) for i in range(JOBS)
    ]
    expected = [fidfleet.score(**each, store=cluster.folder / "alone").fid for each in requests]
    storm, faults, names, began = Chaos(cluster, relay, seed), Counter(), [], time.monotonic()
    while faults.total() < FAULTS:  # jobs arrive throughout, so that the faults meet open ones
        if len(names) < JOBS and faults.total() >= len(names) * FAULTS // JOBS:
            names.append(fidfleet.submit(**requests[len(names)], **cluster.settings))
        if cluster.workspace.log.open_rounds() or len(names) == JOBS:
            faults.update(filter(None, [storm.strike()]))
        elif len(names) < JOBS:
            names.append(fidfleet.submit(**requests[len(names)], **cluster.settings))
        storm.supervise()
        time.sleep(0.8)
    calm, left = time.monotonic(), len(cluster.workspace.log.open_rounds())
    until(lambda: storm.supervise() or not cluster.workspace.log.open_rounds(), 600)
    ended = [fidfleet.status(name, store=cluster.settings["store"]) for name in names]
    errors = [
        abs(e.result.fid / fid - 1) for e, fid in zip(ended, expected, strict=True) if e.result
    ]
    events = Counter(event.kind for name in names for event in cluster.events(name))
    harness.table("Faults", [["Fault", "Times"], *sorted(faults.items())])
    print(f"\n{calm - began:.0f} s of faults left {left} jobs open.")
    print(f"Those took {time.monotonic() - calm:.0f} s more. Events: {dict(events)}.")
    print(f"Batches begun: {len(cluster.lines('batches'))}, for {JOBS * 10} shards.")
    print(f"{len(errors)} of {JOBS} jobs done; the largest relative error is {max(errors):.1e}.")
    print(*(f"{each.job}: {each.message}" for each in ended if not each.result), sep="\n")
    return len(errors) == JOBS and max(errors) < 1e-9


def recovery(cluster: Cluster, request: dict) -> None:
    del cluster.environment["FIDFLEET_LEASE_SECONDS"]
    (cluster.script / "hold-0").touch()
    cluster.workers(3)
    cluster.start("orchestrator")
    fidfleet.submit(**request, n=10, **cluster.settings)
    rows: list[list[object]] = [
        ["Signal to the whole worker", "Seconds until its shard starts elsewhere"]
    ]
    until(lambda: cluster.starts(0))

    def recover_from(number: signal.Signals) -> None:
        before = cluster.starts(0)
        cluster.owner(before[-1]).signal_all(number)
        until(lambda: cluster.starts(0) != before)

    for number in (signal.SIGKILL, signal.SIGTERM):
        rows.append([number.name, harness.timed(partial(recover_from, number))])
    harness.table("Recovery at default settings", rows)


def main(seed: int) -> bool:
    os.environ["FIDFLEET_DEVICE"] = "cpu"
    with harness.workspace() as folder, harness.local_servers(folder) as (redis, s3):
        reference = np.random.RandomState(0).randint(0, 256, (30, 8, 8, 3), np.uint8)
        request = dict(generator="scripted:load", reference=reference, protocol="tiny")
        request |= dict(shard_size=10, batch_size=10, progress=False)
        stormy, quiet = (Cluster(Path(folder, name), redis, s3) for name in ("stormy", "quiet"))
        relay = Relay(s3.port)
        stormy.environment["AWS_ENDPOINT_URL"] = relay.url
        try:
            recovery(quiet, request)
            quiet.close()
            return chaos(stormy, relay, request, seed)
        finally:
            quiet.close()
            stormy.close()
            relay.close()


if __name__ == "__main__":
    sys.exit(not main(int(sys.argv[1]) if sys.argv[1:] else 0))
