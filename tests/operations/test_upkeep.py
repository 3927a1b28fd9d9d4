"""fidfleet doctor and gc."""

import json
import os
import time
from pathlib import Path

import numpy as np
import pytest

import fidfleet
from cluster import fid, until
from fidfleet_storage import FORMAT
from fidfleet_storage.backends.local import LocalStore
from fidfleet_workers.fleet.state import WorkerInfo
from making import pictures, write_files


def checks(command, *options):
    done = command("doctor", "--json", *options)
    found = json.loads(done.stdout)
    assert done.returncode == (not found["ok"])
    return {each["check"]: each["ok"] or each["message"] for each in found["checks"]}


def test_doctor_passes_a_sound_setup_and_says_how_to_mend_each_fault(command, cluster):
    fleet = [word for name, value in cluster.settings.items() for word in (f"--{name}", value)]
    assert checks(command) == dict.fromkeys(["store", "broker", "weights", "device"], True)
    assert "fidfleet worker" in checks(command, *fleet)["workers"]
    cluster.workspace.broker.announce(
        WorkerInfo("new", ("default",), "cpu", FORMAT, fidfleet.__version__)
    )
    assert set(checks(command, *fleet).values()) == {True}
    cluster.workspace.broker.announce(WorkerInfo("old", ("default",), "cpu", FORMAT, "0.0.1"))
    assert "old has 0.0.1" in checks(command, *fleet)["workers"]
    bad = checks(
        command,
        "--broker",
        "redis://127.0.0.1:1",
        "--protocol",
        "tensorflow",
        "--device",
        "cuda:99",
    )
    assert (
        "Redis is running" in bad["broker"],
        "--weights" in bad["weights"],
        "--device" in bad["device"],
    ) == (True,) * 3


def test_doctor_finds_a_store_that_ignores_put_if_absent(command, monkeypatch):
    create = LocalStore.create
    monkeypatch.setattr(
        LocalStore, "create", lambda self, key, data: self.delete(key) or create(self, key, data)
    )
    assert "put-if-absent" in checks(command)["store"]


def test_gc_during_jobs_frees_only_what_nothing_needs(cluster, command, real, monkeypatch):
    store = cluster.workspace.store
    monkeypatch.setenv("FIDFLEET_STORE", store.url)

    def run(line):
        done = command(*line.split())
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout) if "--json" in line else None

    for seed, name in enumerate(["named", "board", "entry"], start=2):
        np.save(f"{name}.npy", pictures(20, seed))
    write_files(Path(), {"run/1.txt": "0.9", "g.txt": "0.25"})
    Path("fidfleet.toml").write_text(
        '[[watch]]\nname="w"\ncheckpoints="run/*"\ngenerator="scripted:load"\nreference="named"\nsamples=40\nsettle_seconds=0'
    )
    for line in (
        "reference add named named.npy",
        "board create b --reference board.npy -n 20",
        "board submit b entry.npy --name e",
        "nightly --once",
    ):
        run(line)
    before = set(store.keys("v1/"))
    cluster.workers(1)
    old = fidfleet.score(pictures(20, 7), reference=pictures(20, 8), **cluster.settings)
    unneeded = {
        key
        for key in set(store.keys("v1/")) - before
        if key.split("/")[1] in ("shards", "chunks", "bundles")
    }

    (cluster.script / "hold-10").touch()
    request = dict(
        generator="scripted:load", checkpoint="g.txt", n=30, shard_size=10, reference=real
    )
    on_fleet = fidfleet.submit(**request, **cluster.settings)
    cluster.start("orchestrator")
    arguments = (
        f"score --generator scripted:load -n 30 --shard-size 10 --reference {real} --json".split()
    )
    in_process = cluster.start(*arguments, environment={"FIDFLEET_BROKER": ""})
    until(lambda: len(cluster.starts(10)) == 2)
    time.sleep(1.5)  # S3's times are whole seconds
    everything = set(store.keys("v1/"))
    assert run("gc --delete --json")["bytes"] == 0
    shown = run("gc --older-than 0 --json")
    assert set(store.keys("v1/")) == everything
    assert run("gc --older-than 0 --delete --json")["bytes"] == shown["bytes"]
    assert {
        key for key in everything - set(store.keys("v1/")) if "/factors/" not in key
    } == unneeded

    (cluster.script / "hold-10").unlink()
    assert fidfleet.wait(on_fleet, **cluster.settings).fid == pytest.approx(
        fidfleet.score(**request, store="other").fid
    )
    assert fid(in_process) > 0
    assert len(cluster.lines("batches")) == 6
    assert fidfleet.status(old.job).result.fid == old.fid
    for name in ("named", "board", "entry"):
        os.remove(f"{name}.npy")
    assert (
        fidfleet.score(pictures(9), reference="named", protocol="tiny-other").reference.count == 20
    )
    assert run("board verify b e --json")["verified"]
    write_files(Path(), {"run/2.txt": "2.9"})
    assert command("nightly", "--once").returncode == 3  # which needs the features of 1.txt
