"""A watch's `keep`. A checkpoint is a number, and its FID is best at 0."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import fidfleet
import tunable
from fidfleet.results.finished import find_job
from fidfleet_storage.backends.local import LocalStore
from fidfleet_storage.blobs.bundles import write_bundle
from fidfleet_storage.digest import sha256
from fidfleet_storage.formats import keys
from fidfleet_storage.locks.gc_holds import hold
from making import write_settled

SCORE = dict(generator="tunable:load", reference="real.npy", shard_size=100)


def watch(name="run", **changes):
    given = dict(name=name, checkpoints="run/*", samples=100, **SCORE) | changes
    return "\n".join(["[[watch]]", *(f"{k} = {json.dumps(v)}" for k, v in given.items()), ""])


def configure(*watches):
    Path("fidfleet.toml").write_text("".join(watches))


@pytest.fixture
def store(tmp_path):
    return LocalStore(tmp_path / "store")


@pytest.fixture
def night(command):
    """Saves checkpoints by step, runs a pass, and returns what it printed."""
    np.save("real.npy", tunable.real_images(200))
    Path("run").mkdir()

    def run(checkpoints, status=0):
        for step, text in checkpoints.items():
            write_settled(f"run/step-{step}", text)
        done = command("nightly", "--once", "--json")
        assert done.returncode == status, done.stderr + done.stdout
        return json.loads(done.stdout)

    return run


def with_features(store):
    """The steps of the checkpoints that have any shard in the store."""
    jobs = (find_job(store, key.split("/")[2]) for key in store.keys(keys.JOBS) if "/job." in key)
    return {
        int(job.samples.label.rpartition("-")[2])
        for job in jobs
        if any(store.keys(keys.shard(shard.id)) for shard in job.samples.shards)
    }


def test_the_best_and_the_latest_stay_and_any_checkpoint_is_still_a_baseline(night, store, shown):
    configure(watch())
    first = night({10: 0.9, 20: 0.5, 30: 0.1, 40: 0.101, 50: 0.102})["scored"]
    pair = f"compare {first[0]['job']} {first[1]['job']}"
    compared, history = shown(pair), shown("nightly history run")
    assert with_features(store) == {10, 20, 30, 40, 50}

    configure(watch(keep=2))
    before = sum(each.size for each in store.objects(keys.SHARDS))
    freed = night({})["freed"]["run"]
    assert freed == before - sum(each.size for each in store.objects(keys.SHARDS))
    assert with_features(store) == {30, 50}
    assert shown("store usage")["kinds"]["scatter matrices"] == 2 * 8 * 64 * 65 // 2  # real.npy's
    assert (shown(pair), shown("nightly history run")) == (compared, history)
    assert night({})["freed"] == {}

    (late,) = night({25: 1.5}, status=3)["scored"]
    assert (late["worse_than"], with_features(store)) == ("run/step-20", {25, 30})
    assert night({60: 0.9})["scored"] == []  # a copy of step 10 is not sampled again
    configure(watch(keep=2, seed=1))
    for step in (10, 20, 25, 40, 50, 60):
        os.remove(f"run/step-{step}")
    night({})
    assert with_features(store) == {30}


def test_cheap_nights_race_postpone_and_alert_with_one_checkpoint_kept(night, store):
    configure(watch(keep=1, forecast=400))
    night({1: 1.2, 2: 1.0, 3: 0.8, 4: 0.6})
    assert with_features(store) == {4}
    assert night({5: 0.3})["scored"][0]["postponed"]
    assert with_features(store) == {4, 5}
    assert night({})["scored"][0]["samples"] == 400
    assert night({6: 0.9}, status=3)["scored"][0]["worse_than"] == "run/step-5"
    assert night({"02": 1.9}, status=3)["scored"][0]["worse_than"] == "run/step-2"
    assert with_features(store) == {5}


def test_what_anyone_else_needs_stays(night, store, command, shown):
    configure(watch())
    points = night({1: 0.9, 2: 0.8, 3: 0.7, 4: 0.6, 5: 0.5, 6: 0.1})["scored"]
    fidfleet.score(**SCORE, checkpoint="run/step-1", n=100, name="mine")  # the watch's own job
    fidfleet.score(**SCORE, checkpoint="run/step-2", n=100, metrics=["fid", "kid"])
    configure(watch("other", checkpoints="run/step-3"), watch(keep=1))
    with hold(store, find_job(store, points[3]["job"])):
        assert "until a later pass" in command("nightly", "--once").stdout
    assert with_features(store) == {1, 2, 3, 4, 6}
    night({})
    assert with_features(store) == {1, 2, 3, 6}
    shown("gc --older-than 0 --delete")
    assert with_features(store) == {3, 6}


def test_uploaded_weights_go_apart_from_chunks_that_others_share(night, store):
    for text in (b"0.9", b"0.5", b"0.2"):  # as a pass uploads them for a fleet
        write_bundle(store, sha256(text), [("weights", [text])])
    write_bundle(store, "another", [("file", [b"0.5"])])
    configure(watch(keep=1))
    night({1: 0.9, 2: 0.5, 3: 0.2})
    assert set(store.keys(keys.BUNDLES)) == set(map(keys.manifest, [sha256(b"0.2"), "another"]))
    assert set(map(store.get, store.keys(keys.CHUNKS))) == {b"0.5", b"0.2"}


@pytest.mark.parametrize("keep", [0, True, "all"])
def test_keep_must_be_a_count(night, keep):
    configure(watch(keep=keep))
    assert "keep in watch run" in night({}, status=2)["errors"][""]
