"""A job has a time, may have a name and tags, and says why it failed."""

import json
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import fidfleet
from fidfleet import BadInput
from fidfleet.run import local_executor
from fidfleet_storage.errors import WorkerUnusable
from fidfleet_storage.repositories.joblog import JobLog
from making import pictures, write_files
from oracles import tiny_fid

REFERENCE = pictures(30, seed=1)


def score(seed=0, **options):
    return fidfleet.score(pictures(8, seed), reference=REFERENCE, **options)


def generate(shift=0.0, **options):
    request = dict(generator="scripted:load", n=8, reference=REFERENCE, options={"shift": shift})
    return fidfleet.score(**request | options)


def ids(listing):
    return [each["job"] for each in listing["jobs"]]


def test_a_result_has_its_name_tags_and_time(command, shown):
    before = time.time()
    tags = dict(step=torch.tensor(9), lr=np.float32(0.1), ema=np.True_, loss=float("nan"), v="1.10")
    result = score(name="run-7", tags=tags)
    expected = '{"step": 9, "lr": 0.1, "ema": true, "loss": "nan", "v": "1.10"}'
    assert before - 1e-3 <= result.time <= time.time()
    for each in (vars(result), shown("status run-7"), shown("list")["jobs"][0]):
        assert (each["job"], each["name"], each["time"]) == (result.job, "run-7", result.time)
        assert json.dumps(each["tags"]) == expected
    for text in (command("status", "run-7").stdout, result._repr_html_()):
        assert "run-7" in text and "step=9, lr=0.1, ema=true" in text


def test_typed_tags_become_numbers_only_if_nothing_is_lost(shown, real):
    typed = "--tag a=900 --tag b=0.5 --tag c=true --tag d=007 --tag e=1.10 --tag f=x=y --tag g/h="
    tags = shown(f"score {real} --reference {real} {typed}")["tags"]
    assert tags == {"a": 900, "b": 0.5, "c": True, "d": "007", "e": "1.10", "f": "x=y", "g/h": ""}


def test_running_a_job_again_keeps_its_id_and_every_name_and_tag(command, shown):
    first = score(name="first", tags={"step": 1})
    for again in (score(), score(name="first", tags={"step": 1})):
        assert (again.job, again.name, again.time) == (first.job, "first", first.time)
    assert score(tags={"good": True}).tags == {"step": 1, "good": True}
    second = score(name="second", tags={"step": 2})
    assert (second.job, second.tags, second.shards.computed) == (first.job, {"step": 2}, 0)

    (listed,) = shown("list")["jobs"]
    assert [listed["name"], *(each["name"] for each in listed["other_labels"])] == [
        "second",
        "first",
    ]
    (listed,) = shown("list --tag step=1")["jobs"]
    assert (listed["name"], listed["tags"]) == ("first", {"step": 1, "good": True})
    assert shown("list --name second --tag step=1")["jobs"] == []
    assert fidfleet.status("first").result.name == "first"
    assert "first [step=1, good=true]" in command("status", "second").stdout


def test_a_shared_name_means_the_job_last_scored_and_says_so(caplog):
    first = score(0, name="run", tags={"step": 1, "ema": True})
    assert (fidfleet.status("run").job, caplog.text) == (first.job, "")
    second = score(2, name="run", tags={"step": 2, "ema": True})
    assert fidfleet.status("run").job == second.job
    assert "2 jobs" in caplog.text and second.job in caplog.text
    assert fidfleet.status("run@ema=true,step=1").job == first.job
    score(0, name="run", tags={"step": 1, "ema": True})
    assert fidfleet.status("run").job == first.job
    with pytest.raises(BadInput, match=r"no job 'run@step=3'.*fidfleet list"):
        fidfleet.status("run@step=3")


def test_a_name_that_looks_like_an_id_never_hides_the_id(caplog):
    first = score(0)
    score(2, name=first.job)
    second = score(2, name=first.job[:6])
    assert fidfleet.status(first.job).job == fidfleet.status(first.job[:6]).job == first.job
    assert second.job in caplog.text
    assert score(3, name="20240101").job == fidfleet.status("20240101").job


def test_a_name_works_wherever_an_id_does(command, shown):
    a, b = generate(name="a"), generate(0.5, name="b")
    found = fidfleet.compare("a", "b")
    assert (found.a.job, found.b.job, found.b.name) == (a.job, b.job, "b")
    assert fidfleet.wait("a").name == "a"
    assert len(fidfleet.features("a")[0]) == 8
    assert shown("report b")["job"] == b.job
    for action in ("cancel", "retry"):
        assert f"Job {a.job} is done" in command(action, "a").stderr


@pytest.mark.parametrize("where", ["folder", "s3"])
def test_any_text_is_a_name_in_either_store(command, request, monkeypatch, where):
    if where == "s3":
        monkeypatch.setenv("FIDFLEET_STORE", request.getfixturevalue("bucket"))
    many = {f"key {index}": "x" * 500 for index in range(50)}
    names = ["../a b/%2F?.json", "Run", "run", "me@x=y", "café [1]", "字" * 160, "🙂" * 200]
    for seed, name in enumerate(names):
        tags = many if name == "run" else {}
        job = score(seed, name=name, tags=tags).job
        assert fidfleet.status(name).job == job
        (listed,) = json.loads(command("list", "--name", name, "--json").stdout)["jobs"]
        assert (listed["job"], listed["name"], listed["tags"]) == (job, name, tags)
    assert fidfleet.status("cafe\u0301 [1]").name == "café [1]"
    assert command("store", "check").returncode == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(name=" "), "name: it must be one line of visible text"),
        (dict(name="a\x1b[2J"), "control characters"),
        (dict(name="a" * 201), "Shorten it to 200"),
        (dict(tags={"a": "b\nc"}), "tags: the value of a must be one line"),
        (dict(tags={"a": torch.ones(2)}), "one number"),
        (dict(tags={"a": None}), "one number"),
        (dict(tags={"a=b": 1}), "without ="),
        (dict(tags={str(key): 1 for key in range(51)}), "at most 50"),
        (dict(tags="step"), "give a dict"),
        (dict(tags=["a=1", "a=2"]), "each key once"),
    ],
)
def test_a_bad_name_or_tag_is_refused(options, message):
    with pytest.raises(BadInput, match=message):
        score(**options)


def failing_with(monkeypatch, error):
    def reduce_job(*arguments):
        raise error

    monkeypatch.setattr(local_executor, "reduce_job", reduce_job)


def test_a_failed_job_says_why_until_it_is_run_again(command, shown):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError):
        failing_with(patch, OSError("no route to https://me:hunter2@example.org/x"))
        score(name="x")
    for found in (shown("status x"), shown("list --state failed")["jobs"][0]):
        assert found["state"] == "failed"
        assert "OSError: no route to https://***@example.org" in found["message"]
    assert "no route" in command("list").stdout and "no route" in command("wait", "x").stderr
    assert not any(b"hunter2" in path.read_bytes() for path in Path("store").rglob("*.json"))

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        failing_with(patch, KeyboardInterrupt())
        score()
    assert shown("status x")["state"] == "local"
    assert score().fid == pytest.approx(tiny_fid(pictures(8), REFERENCE), rel=1e-5)
    assert (shown("status x")["state"], shown("status x")["message"]) == ("done", None)


def test_failing_to_record_a_failure_does_not_hide_it(monkeypatch):
    def refuse(*arguments):
        raise WorkerUnusable("The store is read-only.")

    monkeypatch.setattr(JobLog, "record_local_failure", refuse)
    failing_with(monkeypatch, BadInput("The real cause."))
    with pytest.raises(BadInput, match="The real cause"):
        score()


def test_the_options_that_tell_two_jobs_apart_are_shown(command):
    write_files(Path(), {"prompts.txt": "a cat\n" * 8})
    generate(0.25, name="a", classes=3, prompts="prompts.txt")
    generate(0.5, name="b", classes=3, value_range=(-2, 2))
    status = command("status", "a").stdout
    assert all(each in status for each in ("shift=0.25", "classes=3", "prompts="))
    compared = command("compare", "a", "b").stdout
    for each in ("shift=0.25", "shift=0.5", "value_range=-2 to 2", "prompts=(not set)"):
        assert each in compared
    assert "classes" not in compared
    _, b, a, *shared = command("list").stdout.splitlines()
    assert "shift=0.25" in a and "shift=0.5" in b and "classes" not in a + b
    assert "classes=3" in "".join(shared)
    assert score(layout="NHWC", reference_count=9, reference_seed=4).options == {
        "layout": "NHWC",
        "reference_subsample_seed": "4",
    }


def test_boards_watches_and_references_can_be_told_in_the_list(command, shown, real):
    watch = (
        '[[watch]]\nname="w"\ncheckpoints="run/*"\ngenerator="scripted:load"\nreference="real"\n'
        'samples=8\nsettle_seconds=0\ntags={team="vision"}'
    )
    write_files(Path(), {"fidfleet.toml": watch, "run/step-5.txt": "0.5"})
    np.save("fake.npy", pictures(8))
    assert shown("board list") == {"boards": []}
    shown(f"reference add cats {real}")
    for board in ("faces", "empty"):
        shown(f"board create {board} --reference cats -n 8")
    shown("board submit faces fake.npy --name VAE")
    shown("nightly --once")
    assert [(each["name"], each["tags"], each["kind"]) for each in shown("list")["jobs"]] == [
        ("w", {"watch": "w", "step": 5, "team": "vision"}, "score"),
        ("faces/VAE", {"board": "faces"}, "board"),
        (None, {"reference": "cats"}, "reference"),
    ]

    Path("store/v1/boards/rules/empty.json").write_text("{")
    done = command("board", "list", "--json")
    empty, faces = json.loads(done.stdout)["boards"]
    assert (done.returncode, faces["entries"], faces["leader"]["name"]) == (1, 1, "VAE")
    assert "damaged" in empty["error"]
    assert f"{tiny_fid(pictures(8), REFERENCE):.2f}" in command("board", "list").stdout

    Path("fidfleet.toml").write_text(watch.replace("team", "step"))
    assert "cannot have step" in command("nightly", "--once").stderr


def test_gc_keeps_names_and_check_finds_a_damaged_one(command, shown):
    job = score(name="kept").job
    shown("gc --older-than 0 --delete")
    (label,) = Path("store/v1/jobs", job, "labels").iterdir()
    label.write_text("{")
    assert label.name in command("store", "check").stdout
    assert (ids(shown("list --name kept")), shown("status kept")["state"]) == ([job], "done")


def test_typed_tags_are_not_misread(command, shown, real):
    request = f"score {real} --reference {real} --tag"
    assert "a --tag of its own" in command(*request.split(), "step=900,ema=true").stderr
    shown(f"{request} lr=1e-4 --tag version=1.10")
    found = [len(shown(f"list --tag {tag}")["jobs"]) for tag in ("lr=0.0001", "version=1.1")]
    assert found == [1, 0]
