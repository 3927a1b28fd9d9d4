"""Ids, noise and scores are those of release 0.1.0, so nothing that it got right is lost."""

import shutil
from pathlib import Path

import pytest
import torch

import fidfleet
from fidfleet_storage.records.sets import Generator
from fidfleet_workers.generators import streams
from fidfleet_workers.networks.protocols import find_protocol


def identity(result):
    return result["job"], result["samples"]["id"], result["reference"]["id"], result["protocol"]


def fid(result):
    return pytest.approx(result["metrics"]["fid"]["value"], rel=1e-4)


def test_noise_labels_seeds_and_draws():
    generator = Generator("any", seed=7, classes=1000, labels="random")
    batch = fidfleet.Batch(generator, range(40_000, 40_002), torch.device("cpu"))
    assert [batch.noise(2).flatten().tolist() for _ in range(2)] == [
        [-0.38765960931777954, -0.22477054595947266, -0.21428297460079193, 0.14000801742076874],
        [-1.1215310096740723, 0.40106862783432007, 0.4086662828922272, 0.7063119411468506],
    ]
    assert (batch.seeds, batch.labels.tolist()) == ([1502038386, 113884540], [300, 63])
    assert streams.subsample(3, 1000, 4) == [379, 468, 683, 958]


def test_protocols():
    ids = {
        "tensorflow": "9949db4ffe85bf61",
        "pytorch-fid": "bd4a860f293e610e",
        "clean-fid": "d3e5aa9fcd7ffd93",
        "torchmetrics": "ab13b2c2cbf85cc1",
        "torchvision": "f02660e3f5cf5d2f",
        "dinov2": "28fa9565530dded4",
    }
    assert {name: find_protocol(name).pin().id for name in ids} == ids


def test_a_new_store_gives_the_same_ids_and_scores(release, shown):
    Path("store").rename("old")
    others = release["others"]
    assert shown(others["reference"]["command"]) == others["reference"]["printed"]
    for name, then in release["right"].items():
        now = shown(then["command"])
        assert identity(now) == identity(then["printed"]), name
        assert now["metrics"]["fid"]["value"] == fid(then["printed"]), name
    made, old = ({p.name for p in Path(s, "v1/shards").iterdir()} for s in ("store", "old"))
    assert made <= old


def test_a_new_board_and_series_have_the_same_ids_and_scores(release, shown):
    shutil.rmtree("store")
    Path("run/step-2.pt").unlink()
    others = release["others"]
    for step in ("reference", "board"):
        shown(others[step]["command"])
    (now,), (then,) = (
        each["entries"]
        for each in (shown(others["right entry"]["command"]), others["right entry"]["printed"])
    )
    assert (now["job"], now["metrics"]["fid"]["value"]) == (then["job"], fid(then))
    (now,), then = shown("nightly --once --watch run")["scored"], others["nightly"]["printed"]
    assert (now["job"], now["digest"]) == (then["scored"][0]["job"], then["scored"][0]["digest"])
    assert now["fid"]["value"] == pytest.approx(then["scored"][0]["fid"]["value"], rel=1e-4)
    assert shown("nightly history run")["series"] == "554116618de4"


def test_the_old_stores_right_results_are_reused(release, shown):
    for name, then in release["right"].items():
        now = shown(then["command"])
        assert (now["shards"]["computed"], now.get("superseded")) == (0, None), name
        assert now["metrics"] == then["printed"]["metrics"], name
