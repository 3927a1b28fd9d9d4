"""Watches that score each checkpoint on few samples. A checkpoint is a number, best at 0."""

import csv
import json
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fidfleet
import tunable
from fidfleet_storage.errors import Unavailable
from making import write_settled

WATCH = """
[[watch]]
name = "run"
checkpoints = "run/*.txt"
generator = "tunable:load"
reference = "real.npy"
shard_size = 100
samples = 100
"""


@pytest.fixture
def night(command, tmp_path, monkeypatch):
    """Saves checkpoints by step, runs a pass, and returns its points by step."""
    np.save("real.npy", tunable.real_images())
    Path("fidfleet.toml").write_text(WATCH + "forecast = 1600\ntolerance = '5%'")
    Path("run").mkdir()
    monkeypatch.setenv("SCRIPT", str(tmp_path))

    def run(checkpoints, status=0):
        for step, text in checkpoints.items():
            write_settled(f"run/step-{step}.txt", text)
        done = command("nightly", "--once", "--json")
        assert done.returncode == status, done.stderr + done.stdout
        shown = json.loads(done.stdout)
        return {point["step"]: point for point in shown["scored"] + shown["failed"]}

    return run


def counts(points):
    return {step: point["samples"] for step, point in points.items()}


def test_only_a_possible_new_best_gets_the_full_count(night, command, shown):
    assert counts(night({1: 0.9, 2: 0.6, 3: 0.4})) == {1: 100, 2: 100, 3: 1600}
    better = night({4: 0.2})[4]
    request = dict(generator="tunable:load", reference="real.npy", n=1600, shard_size=100)
    direct = fidfleet.score(**request, checkpoint="run/step-4.txt")
    assert (better["job"], better["fid"]["value"], better["forecast"]) == (
        direct.job,
        direct.fid,
        None,
    )
    hardly_better = night({5: 0.1995})[5]
    assert (hardly_better["samples"], hardly_better["fid"]) == (100, None)
    worse = night({6: 0.5}, status=3)[6]
    assert (worse["samples"], worse["worse_than"]) == (100, "run/step-4.txt")
    assert sum(int(line.split()[2]) for line in Path("batches").read_text().splitlines()) == 3600
    assert night({}) == {}

    assert shown("nightly history run")["best"]["step"] == 4
    done = command("nightly", "history", "run", "--out=h.csv", "--out=h.html", "--tensorboard=tb")
    for text in (done.stdout, Path("h.html").read_text()):
        assert (text.count("forecast from 100"), text.count("measured on 1,600")) == (4, 2)
    rows = list(csv.DictReader(Path("h.csv").read_text().splitlines()))
    assert [row["step"] for row in rows if row["fid"]] == ["3", "4"]
    assert [row["step"] for row in rows if row["forecast"]] == ["1", "2", "5", "6"]
    events = EventAccumulator("tb").Reload()
    assert [each.step for each in events.Scalars("fid/value")] == [3, 4]
    assert len(events.Scalars("fid-forecast/value")) == 4
    assert {job.name for job in fidfleet.list_jobs(tags={"step": 4}).jobs} == {"run"}


def test_while_a_run_keeps_improving_the_full_count_waits_a_pass(night, command, shown):
    night({1: 1.2, 2: 1.0, 3: 0.8, 4: 0.6})
    for step, shift in {5: 0.4, 6: 0.2}.items():
        (point,) = night({step: shift}).values()
        assert (point["samples"], point["postponed"]) == (100, True)
    assert command("nightly", "history", "run").stdout.count("leads, not yet measured") == 1
    os.remove("run/step-6.txt")
    assert counts(night({})) == {6: 1600}
    history = shown("nightly history run")
    assert [point["step"] for point in history["points"] if point["fid"]] == [4, 6]
    assert not any(point["postponed"] for point in history["points"]) and night({}) == {}


def test_an_interrupted_night_resumes_after_its_checkpoint_is_deleted(night):
    night({1: 0.6})
    with mock.patch("fidfleet.nightly.passes.promote", side_effect=Unavailable("Down.")):
        assert night({2: 0.1, 3: "junk"}, status=1).keys() == {3}
    os.remove("run/step-2.txt")
    assert counts(night({})) == {2: 1600}


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("tolerance = 0.1", "needs forecast"),
        ("forecast = 100", "must be above samples"),
        ("forecast = 1600\nclasses = 60", "needs 120 samples"),
    ],
)
def test_settings_that_cannot_work_are_refused(night, command, keys, said):
    Path("fidfleet.toml").write_text(WATCH + keys)
    done = command("nightly", "--once")
    assert done.returncode == 2 and said in done.stderr
