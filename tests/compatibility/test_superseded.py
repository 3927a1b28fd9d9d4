"""What release 0.1.0 got wrong is never returned as right, and its records still open."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import fidfleet
from making import pictures, write_files
from oracles import tiny_fid

REAL, FAKE = pictures(8, seed=1), pictures(6)
MOODY = """import os
def load(checkpoint, device):
    return lambda batch: (batch.noise(3, 8, 8) + float(os.environ["SHIFT"])).tanh()
"""


def fid(result):
    return result["metrics"]["fid"]["value"]


def assert_superseded(shown, command, then, reason):
    status = shown(f"status {then['job']}")
    assert (status["state"], fid(status)) == ("superseded", fid(then))
    assert reason in status["superseded"]["reason"]
    assert "superseded" in command("status", then["job"]).stdout
    for line in (f"wait {then['job']}", f"compare {then['job']} {then['job']}"):
        refused = command(*line.split())
        assert (refused.returncode > 0, "superseded" in refused.stderr) == (True, True)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("transformer", "transformer was ignored"),
        ("captions", "captions"),
        ("stated depth", "nearly black"),
        ("masks", "mask"),
    ],
)
def test_the_same_command_computes_the_right_score(release, shown, command, case, reason):
    then = release["wrong"][case]
    now = shown(then["command"])
    if case == "transformer":
        for file in Path("tuning/step-1").iterdir():
            Path("dit/transformer", file.name).write_bytes(file.read_bytes())
        expected = fid(shown(release["right"]["pipeline"]["command"]))
    else:
        expected = {
            "captions": fid(release["right"]["prompts"]["printed"]),
            "stated depth": tiny_fid(np.repeat(FAKE[..., :1], 3, axis=3), REAL),
            "masks": tiny_fid(FAKE, REAL),
        }[case]
    assert fid(now) == pytest.approx(expected, rel=1e-5)
    assert fid(now) != pytest.approx(fid(then["printed"]), rel=1e-4)
    assert_superseded(shown, command, then["printed"], reason)


@pytest.mark.parametrize(
    ("case", "refusal", "reason"),
    [
        ("unstated depth", "--value-range 0,255", "nearly black"),
        ("cut file", "cut/1.jpg", "cut off"),
        ("contact sheet", "sheet/0011.png", "contact sheets"),
        ("ema", "--option key=", "several sets"),
        ("extra layer", "label_emb", "label_emb"),
        ("range", "far outside", "far outside"),
    ],
)
def test_the_same_command_is_now_refused(release, shown, command, case, refusal, reason):
    then = release["wrong"][case]
    for _ in range(2):
        done = command(*then["command"].split())
        assert (done.returncode, refusal in done.stderr) == (2, True), done.stderr
    assert_superseded(shown, command, then["printed"], reason)


def test_a_report_says_so_above_the_score(release, shown):
    shown(f"report {release['wrong']['contact sheet']['printed']['job']}")
    assert "superseded" in Path("report.html").read_text().partition("95% interval")[0]


def test_a_board_stops_ranking_a_wrong_entry_and_takes_it_again(release, shown):
    def states():
        return {e["name"]: (e["state"], e["rank"]) for e in shown("board show board")["entries"]}

    assert states() == {"right": ("scored", 1), "wrong": ("superseded", None)}
    shown("board publish board --out site")
    assert "superseded" in Path("site/index.html").read_text()
    (entry,) = shown(release["others"]["wrong entry"]["command"])["entries"]
    assert fid(entry) == pytest.approx(fid(shown(release["wrong"]["transformer"]["command"])))
    assert states()["wrong"][0] == "scored"


def test_a_watch_scores_again_only_what_was_wrong(release, shown, command):
    found = json.loads(command("nightly", "--once", "--json").stdout)
    assert [p["checkpoint"] for p in found["scored"]] == ["tuning/step-1"]
    assert [p["checkpoint"] for p in found["failed"]] == ["run/step-2.pt"]
    tuning, run = (shown(f"nightly history {name}") for name in ("tuning", "run"))
    assert [bool(p["superseded"]) for p in tuning["points"]] == [True, False]
    assert tuning["best"]["job"] == found["scored"][0]["job"]
    assert [(p["step"], bool(p["superseded"]), bool(p["fid"])) for p in run["points"]] == [
        (1, False, True),
        (2, True, False),
    ]
    assert shown("nightly --once")["scored"] == []


def test_recompute_corrects_every_job_on_those_samples_and_keeps_the_old_results(
    shown, command, real, monkeypatch
):
    Path("moody.py").write_text(MOODY)
    line = f"score --generator moody:load -n 20 --reference {real}"
    monkeypatch.setenv("SHIFT", "1")
    wrong, sibling = shown(line), shown(f"{line} --metrics kid")
    monkeypatch.setenv("SHIFT", "0")
    assert command(*line.split(), "--recompute", "--precision", "float16").returncode == 2
    assert (fid(shown(line)), shown(line)["shards"]["computed"]) == (fid(wrong), 0)
    right = fidfleet.score(generator="scripted:load", n=20, reference=real, store="other").fid
    again = shown(f"{line} --recompute")
    assert (fid(again), again["shards"]) == (pytest.approx(right), {"computed": 1, "reused": 1})
    assert_superseded(shown, command, sibling, "--recompute")
    assert fid(shown(line)) == fid(shown(f"{line} --metrics kid")) == fid(again)
    assert shown(f"status {sibling['job']}")["state"] == "done"
    (kept,) = Path("store/v1/jobs", wrong["job"], "earlier").iterdir()
    assert fid(json.loads(kept.read_text())["record"]) == fid(wrong)


@pytest.mark.parametrize("case", ["extra layer", "range"])
def test_neither_gc_nor_recompute_hides_a_wrong_result(release, shown, command, case):
    then = release["wrong"][case]
    shown("gc --older-than 0 --delete")
    for more in ([], ["--recompute"]):
        assert command(*then["command"].split(), *more).returncode == 2
        assert shown(f"status {then['printed']['job']}")["state"] == "superseded"


def test_choosing_a_column_does_not_bar_scoring_them_all(release, shown):
    then = release["wrong"]["masks"]
    shown(then["command"])
    for _ in range(2):
        every = shown(then["command"].replace("png", "*"))
        assert (fid(every), every["superseded"]) == (pytest.approx(fid(then["printed"])), None)
    assert shown(f"status {every['job']}")["state"] == "done"


def test_a_stored_reference_of_a_small_range_is_refused(release, shown, command):
    """Named as the first release would have named it, with its copy in the store."""
    with mock.patch("fidfleet_workers.sources.depth.MAX_14_BIT", 0):
        shown("reference add dark twelve")
    for path in Path("store/v1/sets").rglob("inspected.json"):
        path.unlink()
    done = command("score", "fake.npy", "--reference", "dark")
    assert (done.returncode, "nearly black" in done.stderr, "anew" in done.stderr) == (
        2,
        True,
        True,
    )
    assert shown(f"status {release['wrong']['stated depth']['printed']['job']}")["superseded"]


def test_a_watchs_history_follows_a_recomputed_score(shown, real, monkeypatch):
    watch = 'name="w"\ncheckpoints="*.txt"\ngenerator="moody:load"\nreference="real"\nsamples=20'
    write_files(
        Path(),
        {"moody.py": MOODY, "1.txt": "", "fidfleet.toml": f"[[watch]]\n{watch}\nsettle_seconds=0"},
    )
    monkeypatch.setenv("SHIFT", "1")
    (before,) = shown("nightly --once")["scored"]
    monkeypatch.setenv("SHIFT", "0")
    again = shown(
        "score --generator moody:load --checkpoint 1.txt -n 20 --reference real --recompute"
    )
    assert (
        shown("nightly history w")["best"]["fid"]["value"] == fid(again) != before["fid"]["value"]
    )
