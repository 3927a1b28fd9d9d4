"""Reading never destroys: damaged records, those of a newer release, and stray files."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fidfleet
from cluster import until
from fidfleet_storage.backends.local import LocalStore
from fidfleet_storage.errors import FidfleetError
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.formats.layout import content_of
from fidfleet_storage.locks import gc_holds, lock
from making import pictures, write_files

RECOMPUTABLE = ("v1/shards/", "v1/factors/")
DAMAGES = {
    "cut": lambda data, at: data[:at],
    "last byte": lambda data, at: data[:-1],
    "bit": lambda data, at: data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :],
    "zeros": lambda data, at: bytes(len(data)),
    "format": lambda data, at: data.replace(b'"format":1', b'"format":2', 1) + b" ",
}


def contents(folder="store"):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def rewrite(key, change):
    """As a newer release would write it: with a right checksum."""
    path = Path("store", key)
    record = json.loads(path.read_text())["record"]
    change(record)
    path.write_bytes(documents.encode(record))


@pytest.fixture
def store(command):
    """One of every kind of object, with a second ranked entry. Gives the jobs of the two."""
    with tarfile.open(Path(__file__).parent.parent / "compatibility/format-1.tar.xz") as archive:
        archive.extractall(filter="data")
    np.save("second.npy", pictures(8, seed=5) // 2)
    assert command("board", "submit", "board", "second.npy", "--name", "second").returncode == 0
    shutil.copytree("store", "intact")
    return [entry["job"] for entry in ranking(command)[1]]


def ranking(command):
    done = command("board", "show", "board", "--json")
    return done.returncode, json.loads(done.stdout)["entries"] if done.stdout else None


def only(pattern):
    (path,) = Path("store").glob(pattern)
    return path.relative_to("store").as_posix()


def check_reading(command, jobs, key, damaged):
    """`command` lets any exception through that would have been a traceback."""
    shutil.rmtree("store")
    shutil.copytree("intact", "store")
    before = ranking(command)
    Path("store", key).write_bytes(damaged)
    precious = {k: data for k, data in contents().items() if not k.startswith(RECOMPUTABLE)}
    lines = [
        *("board history board", "board publish board --out site", "board verify board kept"),
        *("reference list", "nightly history run", "status", f"compare {jobs[0]} {jobs[1]}"),
        *(
            f"{action} {job}"
            for action in ("status", "wait")
            for job in os.listdir("store/v1/jobs")
        ),
        *("gc --older-than 0 --compact", "store check --data"),
    ]
    if key.startswith((f"v1/jobs/{jobs[0]}", "v1/factors/")):  # it takes a second
        lines.insert(0, f"report {jobs[0]}")
    for line in lines:
        done = command(*line.split())
        assert done.returncode == 0 or done.stdout or done.stderr.count("Error:") == 1, line
    assert key in done.stdout or key.startswith(RECOMPUTABLE)
    after = ranking(command)
    assert after == before or after[0] > 0
    assert precious.items() <= contents().items()
    # Nor does a real gc free anything that the intact store needs.
    for name in ("store", "collected"):
        shutil.copytree("intact", "collected", dirs_exist_ok=True)
        command("gc", "--older-than", "0", "--delete", "--store", name)
    lost = contents("collected").keys() - contents().keys()
    assert lost <= ({key} if key.startswith(RECOMPUTABLE) else set())


def test_any_one_damaged_object_loses_nothing_and_changes_no_ranking_silently(command, store):
    by_kind = {}
    for key, data in sorted(contents("intact").items()):
        by_kind.setdefault((key.split("/")[:2][-1], str(content_of(key))), []).append((key, data))
    assert len(by_kind) >= 18

    for kind in by_kind.values():

        @settings(max_examples=4)
        @given(st.sampled_from(kind), st.sampled_from(list(DAMAGES)), st.floats(0, 0.999))
        def damage_one(chosen, how, place):
            key, data = chosen
            damaged = DAMAGES[how](data, int(place * len(data)))
            check_reading(command, store, key, damaged)

        damage_one()


def test_a_damaged_withdrawal_is_shown_and_repaired(command, store):
    key = only("v1/boards/entries/board/*/000002.json")
    before, damaged = ranking(command), contents()[key][:-1]
    Path("store", key).write_bytes(damaged)
    status, entries = ranking(command)
    assert (status, entries[-1]["name"], entries[-1]["state"]) == (1, "gone", "unreadable")
    assert "Nothing was published" in command("board", "publish", "board", "--out", "site").stderr
    assert json.loads(command("store", "check", "--json").stdout)["faults"] == [
        {"key": key, "state": "repairable"}
    ]
    assert command("store", "repair").returncode == 0
    assert (ranking(command), command("store", "check").returncode) == (before, 0)
    assert damaged in contents("store/v1/set-aside").values()


def test_an_edited_record_is_accepted_only_by_name(command, store):
    key = "v1/boards/rules/board.json"
    Path("store", key).write_text(
        json.dumps(json.loads(contents()[key]), indent=2).replace("0.02", "0.05")
    )
    refused = command("store", "repair")
    assert (refused.returncode, "edited" in refused.stdout, ranking(command)[0]) == (1, True, 1)
    assert command("store", "repair", key).returncode == ranking(command)[0] == 0
    assert json.loads(contents()[key])["record"]["copy_limit"] == 0.05


def test_gc_waits_until_a_hopeless_record_is_set_aside(command, store):
    key = "v1/references/theirs.json"
    Path("store", key).write_bytes(b"\0\0\0")
    fidfleet.score(pictures(9, seed=8), reference="real")

    def freed():
        return json.loads(command("gc", "--older-than", "0", "--json").stdout)

    assert "features and pictures" not in freed()["kinds"]
    assert key in freed()["unreadable"][0]
    assert "set-aside" in command("store", "repair", key).stderr
    assert command("store", "set-aside", "v1/references/real.json").returncode == 2
    assert command("store", "set-aside", key).returncode == 0
    assert freed()["kinds"]["features and pictures"]["objects"] == 2
    command("gc", "--older-than", "0", "--delete")
    assert b"\0\0\0" in contents("store/v1/set-aside").values()


@pytest.mark.parametrize("name", ["job.json", "result.json", "exhibits.json"])
def test_the_same_command_restores_a_jobs_damaged_record(command, store, name):
    path, before = Path("store/v1/jobs", store[1], name), ranking(command)
    path.write_bytes(b"damaged")
    assert command("board", "submit", "board", "second.npy", "--name", "second").returncode == 0
    assert (ranking(command), command("store", "check").returncode) == (before, 0)
    assert b"damaged" in contents("store/v1/set-aside").values()


def test_a_damaged_store_id_is_kept_and_stops_only_a_fleet(command, store, redis_server):
    intact = contents()["store.json"]
    Path("store/store.json").write_bytes(intact[:-1])
    assert ranking(command)[0] == 0
    assert "store.json" in command("orchestrator", "--broker", redis_server.url).stderr
    command("store", "repair")
    assert contents()["store.json"] == intact


def test_stray_files_are_ignored_and_kept(command, store):
    before = ranking(command)
    for folder in (keys.LOCKS + "gc", keys.OPEN, keys.GC_HOLDS, keys.FACTORS):
        Path("store", folder).mkdir(parents=True, exist_ok=True)
    folders = [Path("store"), *filter(Path.is_dir, Path("store").rglob("*"))]
    names = (".DS_Store", ".nfs0001", "Thumbs.db", "._000001.json", "000009.json~", "a copy.json")
    strays = [write_files(folder, dict.fromkeys(names, "x")) for folder in folders]
    for line in (
        *("status", "reference list", "nightly history run", "board history board"),
        *(f"status {job}" for job in os.listdir("intact/v1/jobs")),
        *("store check --data", "gc --older-than 0 --delete", "score second.npy --reference real"),
    ):
        assert command(*line.split()).returncode == 0, line
    assert ranking(command) == before
    assert all((folder / name).exists() for folder in strays for name in names)


NEWER = {
    "output": lambda job: job["sample_outputs"].append({"kind": "clip", "protocol": None}),
    "field": lambda job: job["samples"]["generator"].update(truncation=0.5),
}


def test_only_the_jobs_of_a_newer_client_wait(cluster, command, real, tmp_path, monkeypatch):
    place = {"store": str(tmp_path / "store"), "broker": cluster.settings["broker"]}
    cluster.environment["FIDFLEET_STORE"] = place["store"]
    monkeypatch.setenv("FIDFLEET_BROKER", place["broker"])
    *odd, with_event, unset = (
        fidfleet.submit(
            generator="scripted:load", n=10, options={"shift": shift / 10}, reference=real
        )
        for shift in range(4)
    )
    for job, change in zip(odd, NEWER.values(), strict=True):
        rewrite(keys.job(job), change)
    event = {"kind": "preempted", "time": 1.0, "message": "Later."}
    documents.write(LocalStore(Path("store")), f"v1/jobs/{with_event}/events/000001/x.json", event)
    rewrite(keys.job(unset), lambda job: job["samples"]["generator"].update(truncation=None))
    orchestrator = cluster.start("orchestrator")
    cluster.worker()
    until(lambda: fidfleet.status(unset).state == "done")
    problems = json.loads(command("status", "--json").stdout)["problems"]
    for job, cause in zip(
        [*odd, with_event], ["sample_outputs", "truncation", "kind"], strict=True
    ):
        status = fidfleet.status(job)
        assert (status.state, cause in status.message) == ("running", True)
        assert status.message in problems
        assert job in orchestrator.said()
    assert len(json.loads(command("gc", "--json").stdout)["unreadable"]) == 2
    assert {line[-1] for line in cluster.lines("batches")} == {"0.3"}
    assert "cancelled" in command("cancel", odd[0]).stdout
    assert orchestrator.poll() is None


PAUSING_GC = """
import os, signal
from fidfleet.cli.main import main
from fidfleet.admin import garbage
from fidfleet_storage.locks import gc_holds
gc_holds._LAPSE_SECONDS, find = 1, garbage.find_garbage
garbage.find_garbage = lambda *given: (find(*given), os.kill(os.getpid(), signal.SIGSTOP))[0]
main()
"""


def test_a_gc_that_was_paused_past_its_lock_stops(monkeypatch):
    request = dict(samples=pictures(9), reference=pictures(9, seed=1))
    fidfleet.score(**request)
    arguments = [sys.executable, "-c", PAUSING_GC, "gc", "--older-than", "0", "--delete"]
    paused = subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True)
    os.waitpid(paused.pid, os.WUNTRACED)
    monkeypatch.setattr(gc_holds, "_LAPSE_SECONDS", 1)
    fidfleet.score(**request)  # takes the lapsed lock, and counts on the stored shards
    before = contents()
    paused.send_signal(signal.SIGCONT)
    assert "lost its lock" in paused.communicate()[1]
    assert (paused.returncode, contents()) == (1, before)


def test_a_holder_notices_that_its_lock_has_been_cleared_away():
    store = LocalStore(Path("store"))
    with lock.locked(store, "gc", 60) as held:
        held.renew()
        held.check()
        store.delete(*store.keys(keys.LOCKS))
        held.renew()
        with pytest.raises(FidfleetError, match="lost its lock"):
            held.check()
    assert store.keys(keys.LOCKS) == []
