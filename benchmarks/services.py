"""How the costs of a board, the monitor and `list` grow with what the store holds.

python benchmarks/services.py
"""

import json
import os
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import harness
from harness import FIDFLEET, run, table, timed

from fidfleet.config.option_sets import RUN
from fidfleet.leaderboard import site
from fidfleet.leaderboard.board import Board
from fidfleet.leaderboard.standings import standings
from fidfleet.monitor.prometheus import exposition
from fidfleet.monitor.snapshot import FleetObserver
from fidfleet.workspace import Workspace
from fidfleet_storage.backends.store import open_store
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.records.job import Job
from fidfleet_storage.records.report import ReportImages
from fidfleet_storage.records.result import Result
from many_jobs import copy_job, counted_requests


def main(folder: Path) -> None:
    for seed, name in enumerate(("real", "fake")):
        images = np.random.RandomState(seed).randint(0, 256, (200, 32, 32, 3), np.uint8)
        np.save(folder / f"{name}.npy", images)
    with harness.local_servers(folder) as (redis, s3):
        settings = {"store": str(folder / "store"), "broker": redis.url}
        place = ["--store", settings["store"]]
        rules = ["--reference", folder / "real.npy", "-n", 200, "--protocol", "tiny"]
        run([*FIDFLEET, "board", "create", "b", *rules, *place])
        run([*FIDFLEET, "board", "submit", "b", folder / "fake.npy", "--name", "first", *place])
        workspace = Workspace.connect(RUN.parse(settings))
        store, board = workspace.store, Board.open(workspace.store, "b")
        entry = board.latest("first")[1]
        kinds = (keys.job, Job), (keys.result, Result), (keys.report_images, ReportImages)
        job, result, exhibits = (documents.read(store, key(entry.job), kind) for key, kind in kinds)
        for output in store.keys(keys.SHARDS):  # so that reading one would fail
            store.delete(output)

        boards = [["Entries", "show, ms", "Each", "publish, ms", "Each"]]
        monitor = [["Finished jobs", "status, ms", "/metrics with a new snapshot, ms"]]
        for index in range(1, 10_000):
            name = f"{index:020x}"
            fid = result.metrics["fid"]
            metrics = result.metrics | {"fid": replace(fid, value=fid.value + index / 1e4)}
            documents.write(store, keys.job(name), replace(job, id=name))
            documents.write(store, keys.result(name), replace(result, job=name, metrics=metrics))
            if index < 1000:
                documents.write(store, keys.report_images(name), exhibits)
                board.append(0, replace(entry, name=f"entry {index}", job=name, time=time.time()))
            count = index + 1
            if count in (100, 1000):
                show = best(lambda: standings(board))
                publish = best(lambda: site.publish(board, str(folder / "site"), site.Disclosure()))
                boards.append([count, show, show / count, publish, publish / count])
            if count in (100, 10_000):
                status = best(lambda: run([*FIDFLEET, "status", *place, "--broker", redis.url]))
                metrics_cost = best(lambda: exposition(FleetObserver(workspace).snapshot()), 30)
                monitor.append([count, status, metrics_cost])
        table("A board in a folder", boards)
        table("The monitor", monitor)
        measure_list(s3, job, result)


def measure_list(s3, job: Job, result: Result) -> None:
    """Counts the HTTP requests of whole commands, at a relay in front of the S3 server."""
    os.environ.update(s3.environment)
    rows = [["Stored by", "Command", "Jobs shown", "Requests", "Seconds"]]
    filters = ["list --name run-7", "list --tag step=700", "status run-7@step=700"]
    for labelled, lines in ((False, ["list"]), (True, ["list", *filters])):
        url = f"s3://{s3.bucket}/{labelled}"
        copy_job(open_store(url), job, result, range(10_000), labelled)
        for line in lines:
            with counted_requests(s3) as requests:
                done = run([*FIDFLEET, *line.split(), "--store", url, "--json"])
            shown = len(json.loads(done.output).get("jobs", [None]))
            writer = "This release" if labelled else "An earlier release"
            rows.append([writer, line, shown, len(requests), done.seconds])
    table("10,000 jobs of a fleet on S3", rows)


def best(action, times: int = 3) -> float:
    return 1000 * min(timed(action) for _ in range(times))


if __name__ == "__main__":
    with harness.workspace() as scratch:
        main(scratch)
