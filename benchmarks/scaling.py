"""Sixteen workers on 5-second shards, from 100 shards to a million samples, and with one slow.

    python benchmarks/scaling.py

A 64-feature network sleeps in place of the GPU. Redis, the S3 server and the workers are real.
"""

import time
from pathlib import Path

import numpy as np
import psutil

import harness
from harness import table, timed

import fidfleet
from cluster import Cluster, until
from fidfleet_storage.backends.store import Store
from fidfleet_storage.formats import keys
from fidfleet_storage.moments import Moments
from fidfleet_storage.records.result import Provenance
from fidfleet_storage.records.sets import Output
from fidfleet_storage.repositories.outputs import encode_partial, read_output
from relay import Relay

WORKERS, SHARD_SECONDS, SHARD = 16, 5, 1000


def measure(cluster: Cluster, relay: Relay, reference: Path, shards: int) -> list[object]:
    def messages() -> int:
        return cluster.redis.client.info("commandstats").get("cmdstat_lpush", {}).get("calls", 0)

    requests, sent = len(relay.requests), messages()
    arguments = (
        f"score --generator scripted:load --protocol sleepy --batch-size 500 --seed {shards}"
    )
    began = time.perf_counter()
    submitter = cluster.start(
        *arguments.split(),
        "-n",
        shards * SHARD,
        "--reference",
        reference,
        "--no-thumbnails",
        "--json",
    )
    watched, peak, reducing = psutil.Process(submitter.pid), 0, None
    while submitter.poll() is None:
        peak = max(peak, watched.memory_info().rss)
        if reducing is None and any(lease.task.is_reduce for lease in cluster.fleet().leases):
            reducing = time.perf_counter()
        time.sleep(0.25)
    ended = time.perf_counter()
    assert submitter.result()["samples"]["count"] == shards * SHARD
    sharding = (reducing or ended) - began
    worker_peak = max(p.family()[1].memory_info().rss for p in cluster.processes[:WORKERS])
    return [
        shards,
        ended - began,
        (ended - began) / shards,
        f"{shards * SHARD_SECONDS / (WORKERS * sharding):.1%}",
        ended - (reducing or ended),
        (messages() - sent) / shards,
        (len(relay.requests) - requests) / shards,
        peak >> 20,
        worker_peak >> 20,
    ]


def stragglers(cluster: Cluster, reference: Path) -> None:
    def seconds(shards: int, seed: int) -> float:
        request = dict(generator="scripted:load", protocol="sleepy", n=shards * SHARD, seed=seed)
        request |= dict(reference=reference, thumbnails=False, progress=False)
        until(lambda: not cluster.fleet().busy)
        return timed(lambda: fidfleet.score(**request, **cluster.settings))

    sizes = 4, 16, 48, 100
    even = [seconds(shards, seed=shards + 1) for shards in sizes]
    cluster.processes[0].terminate()
    cluster.processes[0].wait()
    cluster.worker(environment={"STANDIN_SECONDS": str(10 * SHARD_SECONDS / SHARD)})
    until(lambda: len(cluster.fleet().workers) == WORKERS)
    seconds(WORKERS, seed=0)  # for the new worker to load its network
    rows = [[n, a, (b := seconds(n, seed=n + 2)), b / a] for n, a in zip(sizes, even, strict=True)]
    header = ["Shards", "Seconds", "With one worker at a tenth of the speed", "Ratio"]
    table("Stragglers", [header, *rows])


def full_width(store: Store) -> None:
    features = np.random.RandomState(0).rand(SHARD, 2048).astype(np.float32)
    moments, output, names = Moments.of(features), Output("partial", "wide"), iter(range(99))
    provenance = Provenance("cpu", {}, {})
    key = keys.output("0", output)
    data = encode_partial(key, features, moments, provenance)
    steps = {
        "Sum 1,000 rows on the CPU": lambda: Moments.of(features),
        "Encode": lambda: encode_partial(key, features, moments, provenance),
        "Upload": lambda: store.create(keys.output(str(next(names)), output), data),
        "Download, verify and unpack": lambda: read_output(store, "0", output).packed,
        "Merge": lambda: moments.merge(moments),
    }
    rows = (
        [name, round(1000 * np.median([timed(step) for _ in range(7)]))]
        for name, step in steps.items()
    )
    table("One partial of 2,048 features (25 MB)", [["Step", "Milliseconds"], *rows])


def main() -> None:
    with harness.workspace() as folder, harness.local_servers(folder) as (redis, s3):
        cluster, relay = Cluster(folder / "cluster", redis, s3), Relay(s3.port)
        del cluster.environment["FIDFLEET_LEASE_SECONDS"]
        cluster.environment |= {
            "AWS_ENDPOINT_URL": relay.url,
            "STANDIN_SECONDS": str(SHARD_SECONDS / SHARD),
        }
        np.save(
            reference := folder / "reference.npy",
            np.random.RandomState(0).randint(0, 256, (200, 8, 8, 3), np.uint8),
        )
        try:
            full_width(cluster.workspace.store)
            cluster.workers(WORKERS)
            warm_up = dict(
                generator="scripted:load", protocol="sleepy", n=2 * WORKERS * 100, shard_size=100
            )
            fidfleet.score(**warm_up, reference=reference, **cluster.settings, thumbnails=False)
            until(lambda: not cluster.fleet().busy)
            header = ["Shards", "Seconds", "Per shard", "GPU busy", "Reduce, s"]
            header += [
                "Messages per shard",
                "Store requests per shard",
                "Dispatcher MB",
                "Worker MB",
            ]
            rows = [measure(cluster, relay, reference, shards) for shards in (100, 1000)]
            table(
                f"{WORKERS} workers; the busy share runs from submission to the reduce",
                [header, *rows],
            )
            stragglers(cluster, reference)
        finally:
            cluster.close()
            relay.close()


if __name__ == "__main__":
    main()
