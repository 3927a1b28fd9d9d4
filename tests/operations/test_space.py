"""Small partials, compaction, gc's holds and `store usage`. Protocol "tiny" has 64 features."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import fidfleet
from fidfleet.config.option_sets import RUN
from fidfleet.plan.stager import open_stager
from fidfleet.results.finished import find_job
from fidfleet_storage.backends.local import LocalStore
from fidfleet_storage.backends.store import open_store
from fidfleet_storage.blobs.bundles import write_bundle
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.locks.gc_holds import hold, hold_uploads
from fidfleet_storage.records.job import GcHold
from fidfleet_storage.repositories import compaction
from fidfleet_storage.repositories.outputs import read_output
from making import pictures
from oracles import tiny_fid

SCATTER = 8 * 64 * 65 // 2
REAL = pictures(80, seed=1)


@pytest.fixture
def store(tmp_path):
    return LocalStore(tmp_path / "store")


def contents(pattern="*"):
    return {path: path.read_bytes() for path in Path("store").rglob(pattern) if path.is_file()}


def age(days, pattern="*"):
    for path in contents(pattern):
        os.utime(path, (time.time() - days * 86_400,) * 2)


def scatters(shown, options=""):
    return shown(f"gc --compact {options}")["kinds"]["scatter matrices"]


def test_a_small_shard_costs_its_features_and_scores_the_same():
    samples = pictures(90)
    small = fidfleet.score(samples, reference=REAL, shard_size=16)
    assert max(map(len, contents("partial-*").values())) < SCATTER
    whole = fidfleet.score(samples, reference=REAL, shard_size=100)
    assert small.fid == pytest.approx(whole.fid, rel=1e-12)
    assert small.fid == pytest.approx(tiny_fid(samples, REAL), rel=1e-5)


def test_compaction_frees_the_scatters_and_changes_no_number(shown, monkeypatch):
    request = dict(generator="scripted:load", n=80, shard_size=40, reference=REAL)
    jobs = []
    for name in ("0.3", "0.6"):
        Path(name).write_text(name)
        jobs.append(fidfleet.score(**request, checkpoint=name))
    compared, rows = shown(f"compare {jobs[0].job} {jobs[1].job}"), fidfleet.features(jobs[0].job)
    before = contents()
    assert scatters(shown) == {"objects": 6, "bytes": 6 * SCATTER}
    assert shown("gc --delete")["bytes"] == 0 and contents() == before

    monkeypatch.setattr(compaction, "_THREADS", 2)  # so that it takes two turns at the lock
    monkeypatch.setattr(compaction, "_TURN_SECONDS", 0)
    monkeypatch.setattr(compaction, "_PAUSE_SECONDS", 0)
    freed = scatters(shown, "--delete")["bytes"]
    assert freed == sum(map(len, before.values())) - sum(map(len, contents().values()))
    assert freed >= 6 * SCATTER and contents().keys() == before.keys()
    assert scatters(shown)["objects"] == 0

    again = shown(f"compare {jobs[0].job} {jobs[1].job}")
    assert again["paired"] and again["stderr"] == pytest.approx(compared["stderr"], rel=1e-6)
    np.testing.assert_equal(fidfleet.features(jobs[0].job), rows)
    reused = fidfleet.score(**request, checkpoint="0.3", metrics=["fid", "kid"])
    assert (reused.shards.computed, reused.fid) == (0, pytest.approx(jobs[0].fid, rel=1e-12))


@pytest.mark.parametrize("on_s3", [False, True])
def test_readers_find_every_partial_while_it_is_compacted(on_s3, bucket, shown, monkeypatch):
    url = bucket if on_s3 else "store"
    monkeypatch.setenv("FIDFLEET_STORE", url)
    store = open_store(url)
    job = find_job(store, fidfleet.score(pictures(120), reference=REAL, shard_size=20).job)
    partial, shards, done = job.sample_outputs[0], list(job.work()), []

    def read(shard):
        first = read_output(store, shard, partial).rows
        while not done:
            assert keys.output(shard, partial) in store.keys(keys.shard(shard))
            np.testing.assert_array_equal(read_output(store, shard, partial).rows, first)
        return read_output(store, shard, partial).has_scatter

    with ThreadPoolExecutor(3) as pool:
        readers = pool.map(read, shards[:3])
        try:
            assert scatters(shown, "--delete")["objects"] == 10
        finally:
            done.append(True)
    assert list(readers) == [False] * 3


def test_a_compaction_that_fails_at_the_swap_leaves_every_partial_whole(command, monkeypatch):
    fidfleet.score(pictures(40), reference=REAL)
    before = contents()

    def fail(source, target):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(os, "replace", fail)
    assert command("gc", "--compact", "--delete").returncode == 2
    assert contents() == before


def test_compaction_leaves_damaged_partials_and_those_in_use(store, shown):
    job = find_job(store, fidfleet.score(pictures(40), reference=REAL).job)
    with hold(store, job):
        said = shown("gc --compact --delete")
    assert (said["bytes"], list(said["held"].values())) == (0, [2 * SCATTER])
    path, data = max(contents("partial-*").items(), key=lambda item: len(item[1]))
    path.write_bytes(damaged := data[:-1] + bytes([data[-1] ^ 1]))
    assert scatters(shown, "--delete")["objects"] == 1
    assert path.read_bytes() == damaged


def test_compaction_does_not_give_an_old_job_another_month(shown):
    fidfleet.score(pictures(40), reference=REAL)
    age(31)
    age(3, "partial-*")  # as if they were compacted then
    shown("gc --delete")
    assert not contents("partial-*")


def test_live_features_are_deleted_only_when_asked(command, shown):
    def generate(batch):
        return torch.tanh(batch.noise(3, 8, 8))

    live = fidfleet.score(generator=generate, n=40, reference=REAL, keep_features=True)
    rows, needed = fidfleet.features(live.job), sum(map(len, contents("shards/*/*").values()))
    age(40)
    assert shown("gc")["live_bytes"] == needed
    assert "--include-live" in command("gc", "--delete", "--compact").stdout
    np.testing.assert_equal(fidfleet.features(live.job), rows)
    assert not shown(f"report {live.job}")["left_out"].keys() - {"counts"}
    shown("gc --older-than 0 --delete --include-live")
    assert not contents("shards/*/*")


def test_parts_of_shards_go_after_two_days_and_are_never_compacted(store, shown):
    job = find_job(store, fidfleet.score(pictures(40), reference=REAL).job)
    shard, partial = job.samples.shards[0].id, job.sample_outputs[0]
    old, new = (keys.output(keys.part_id(shard, range(n, n + 20)), partial) for n in (0, 20))
    data = store.get(keys.output(shard, partial))
    store.create(old, data)
    age(3)
    store.create(new, data)
    assert shown("gc --delete --compact")["kinds"]["parts of shards"]["objects"] == 1
    assert (store.exists(old), store.get(new)) == (False, data)


def test_a_command_that_has_uploaded_keeps_only_its_own_uploads(store, command, shown):
    write_bundle(store, "unneeded", [("a", [b"old bytes"])])
    Path("weights").write_bytes(b"new bytes")
    with open_stager(RUN.parse({})) as stager:
        digest = stager.attach("weights").sha256
        stager.stage()  # it now waits for the fleet, or is killed
        (key,) = store.keys(keys.GC_HOLDS)
        assert key in command("gc", "--older-than", "0", "--delete").stdout
        assert store.keys(keys.BUNDLES) == [keys.manifest(digest)]
        assert list(contents("chunks/*").values()) == [b"new bytes"]
    assert shown("gc --older-than 0 --delete")["held"] == {} == contents("chunks/*")


def test_an_unfinished_upload_keeps_all_chunks_until_it_has_stalled(store, shown):
    write_bundle(store, "unneeded", [("a", [b"the upload may count on these bytes"])])
    age(40)
    size = sum(map(len, (contents("chunks/*") | contents("bundles/*")).values()))
    documents.write(store, earlier := keys.GC_HOLDS + "of_an_earlier_release", GcHold(None))
    assert shown("gc --delete")["held"] == {earlier: size}
    store.delete(earlier)
    with hold_uploads(store, ["unfinished"]):
        assert list(shown("gc --delete")["held"].values()) == [size]
        age(2, "pins/*")
        assert shown("gc --delete")["bytes"] == size


def test_usage_adds_up_by_kind_and_names_what_keeps_the_space(store, command, shown):
    def shard_bytes(images):
        return sum(o.size for shard in images.shards for o in store.objects(keys.shard(shard.id)))

    np.save("real.npy", REAL)
    np.save("entry.npy", pictures(20, seed=2))
    shown("reference add real real.npy")
    shown("board create b --reference real -n 20")
    shown("board submit b entry.npy --name e")
    old = find_job(store, fidfleet.score(pictures(30, seed=3), reference="real").job)
    age(40)
    new = find_job(store, fidfleet.score(pictures(10, seed=4), reference="real").job)
    Path("store/.DS_Store").write_text("stray")

    usage = shown("store usage")
    assert usage["bytes"] == sum(usage["kinds"].values()) == sum(map(len, contents().values()))
    assert (usage["kinds"]["scatter matrices"], usage["kinds"]["other files"]) == (3 * SCATTER, 5)
    assert usage["kinds"]["thumbnails"] == sum(map(len, contents("thumbnails.h5").values()))
    by = {(each["kind"], each["name"]): each for each in usage["kept_by"]}
    assert by["nothing", None]["bytes"] == shown("gc")["bytes"] >= shard_bytes(old.samples)
    assert by["recent jobs", None]["alone"] == shard_bytes(new.samples)
    assert by["reference", "real"]["alone"] == 0
    assert by["board", "b"]["bytes"] == by["board", "b"]["alone"] + by["reference", "real"]["bytes"]
    assert "board b" in command("store", "usage").stdout
    assert json.loads(command("store", "check", "--data", "--json").stdout)["faults"] == []
