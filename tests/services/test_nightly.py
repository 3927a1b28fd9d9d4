"""Watches. The scripted generator's checkpoint is a number: the larger, the worse its FID."""

import csv
import json
import os
import threading
import time
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import guides
from cluster import until
from fidfleet.nightly.beat import schedule_of
from fidfleet.nightly.history import find_series
from fidfleet.nightly.watch import WatchConfig
from fidfleet.plan.checkpoints import step_of
from fidfleet_storage.backends.local import LocalStore
from fidfleet_storage.backends.store import open_store
from fidfleet_storage.errors import Unavailable
from fidfleet_storage.locks.lock import locked
from fidfleet_storage.repositories.passes import last_passes
from fidfleet_workers.generators.dcgan import DCGAN
from making import pictures, write_files, write_folder


def configure(**changes):
    keys = dict(
        name="run",
        checkpoints="run/*.txt",
        generator="scripted:load",
        reference="real",
        samples=200,
    )
    lines = (f"{key} = {json.dumps(value)}" for key, value in (keys | changes).items())
    Path("fidfleet.toml").write_text("\n".join(["[[watch]]", *lines]))


def save(name, text, age=120):
    write_files(Path("run"), {name: text})
    os.utime(Path("run", name), (time.time() - age,) * 2)


@pytest.fixture
def once(command, real):
    def run(status=0):
        done = command("nightly", "--once", "--json")
        assert done.returncode == status, done.stderr + done.stdout
        shown = json.loads(done.stdout)
        return [Path(point["checkpoint"]).name for point in shown["scored"]], shown

    configure()
    return run


@pytest.fixture
def webhook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if server.status == 200:
                server.texts.append(body["text"])
            self.send_response(server.status)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.texts, server.status = [], 200
    server.url = f"http://127.0.0.1:{server.server_port}/s3cret"
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_each_checkpoint_is_scored_once_by_content_in_step_order(once, monkeypatch):
    for name, text in {"step-1000.txt": "0.6", "step-900.txt": "0.9", "latest.txt": "0.6"}.items():
        save(name, text)
    save("step-1100.txt", "0.3", age=5)
    names, shown = once()
    assert (names, shown["waiting"]) == (["step-900.txt", "step-1000.txt"], ["run/step-1100.txt"])
    with monkeypatch.context() as patched:
        patched.setattr("fidfleet.nightly.passes.with_checkpoint", None)  # nothing is read again
        assert once()[0] == []
    modified = os.path.getmtime("run/latest.txt")
    save("latest.txt", "0.1")
    os.utime("run/latest.txt", (modified, modified))
    assert once()[0] == ["latest.txt"]


def test_an_interrupted_pass_loses_no_checkpoint_that_is_deleted_meanwhile(once, monkeypatch):
    save("step-1.txt", "0.9")
    save("step-2.txt", "0.6")
    with monkeypatch.context() as patched:
        patched.setattr("fidfleet.nightly.passes.wait_for", Mock(side_effect=Unavailable("Down.")))
        assert once(status=1)[0] == []
    os.remove("run/step-1.txt")
    assert once()[0] == ["step-1.txt", "step-2.txt"]


def test_a_failure_that_was_not_the_checkpoints_can_be_retried(once, command, monkeypatch):
    save("step-1.txt", "0.9")
    with monkeypatch.context() as patched:
        patched.setenv("SCRIPT", "not-mounted")
        assert once(status=1)[1]["failed"]
    assert once()[0] == []
    assert "step-1.txt has FID" in command("nightly", "--once", "--retry").stdout


def test_a_corrected_queue_applies_to_checkpoints_that_are_waiting(cluster, real):
    configure(queue="gpus")
    save("step-1.txt", "0.9")
    save("step-2.txt", "0.6")
    waiting = cluster.start("nightly", "--once")
    cluster.workers(1)
    until(lambda: "No worker is on queue 'gpus'" in waiting.said())
    waiting.terminate()
    waiting.wait()
    assert not cluster.workspace.store.keys("v1/locks/")
    os.remove("run/step-1.txt")
    configure()
    scored = cluster.start("nightly", "--once", "--json").result()["scored"]
    assert [point["step"] for point in scored] == [1, 2]


def test_a_checkpoint_without_a_step_spoils_no_others_and_takes_its_twins(once, command):
    def steps():
        command("nightly", "history", "run", "--tensorboard", "logs")
        return [event.step for event in EventAccumulator("logs").Reload().Scalars("fid/value")]

    save("step-100.txt", "0.9")
    save("best.txt", "0.6")
    once()
    assert steps() == [100]
    save("step-200.txt", "0.6")
    assert (once()[0], steps()) == ([], [100, 200])


def test_the_commands_store_wins_over_a_watchs(once, command):
    configure(store="production")
    save("step-1.txt", "0.9")
    assert "has FID" in command("nightly", "--once", "--store", "scratch").stdout
    assert not Path("production").exists()


def test_a_folder_waits_for_its_marker(once):
    Path("own.py").write_text(
        "import scripted\ndef load(path, device): return scripted.load(path / 'w', device)"
    )
    configure(checkpoints="run/checkpoint-*", marker="DONE", generator="own:load")
    save("checkpoint-5/w", "0.5")
    assert once()[1]["waiting"] == ["run/checkpoint-5"]
    save("checkpoint-5/DONE", "")
    assert once()[0] == ["checkpoint-5"]


def test_regressions_failures_and_silence_are_told_once(once, webhook, tmp_path, caplog):
    configure(webhook=webhook.url, margin=1)
    for name, text in {
        "1.txt": "0.5",
        "2<!here>.txt": "garbage",
        "3.txt": "0.501",
        "4.txt": "1.5",
    }.items():
        save(name, text, age=3 * 86_400)
    webhook.status = 500
    names, shown = once(status=3)
    assert names == ["1.txt", "3.txt", "4.txt"]
    assert [point["regression"] for point in shown["scored"]] == [False, False, True]
    assert "garbage" in shown["failed"][0]["error"]
    webhook.status = 200
    assert once()[0] == once()[0] == []
    failure, regression, silence = webhook.texts
    assert "2&lt;!here&gt;.txt could not be scored" in failure
    assert "worse than run/1.txt" in regression
    assert "no new checkpoint for 72 hours" in silence
    stored = b"".join(
        path.read_bytes() for path in (tmp_path / "store").rglob("*") if path.is_file()
    )
    assert "s3cret" not in caplog.text
    assert b"s3cret" not in stored

    save("0.txt", "2.5")  # early in training, and late to arrive
    assert once()[0] == ["0.txt"]


def test_changing_a_setting_starts_a_new_series(once, command):
    save("1.txt", "0.5")
    once()
    configure(priority=5, schedule="0 3 * * *")
    assert once()[0] == []
    configure(samples=100)
    assert once()[0] == ["1.txt"]
    shown = json.loads(command("nightly", "history", "run", "--json").stdout)
    (earlier,) = shown["other_series"]
    before = json.loads(command("nightly", "history", "run", "--series", earlier, "--json").stdout)
    assert before["best"]["job"] != shown["best"]["job"]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"sampels": 5}, "'sampels'. Did you mean 'samples'"),
        ({"samples": "many"}, "samples in watch run"),
        ({"schedule": "0 25 * * *"}, "schedule"),
        ({"timezone": "Mars/Olympus"}, "timezone in watch run"),
        ({"checkpoints": "run/**/*.txt"}, "one * for each folder"),
        ({"reference": "nowhere"}, "nowhere"),
    ],
)
def test_a_mistake_in_a_watch_is_named_and_json_still_has_its_list(once, change, said):
    configure(**change)
    names, shown = once(status=2)
    assert (names, said in "".join(shown["errors"].values())) == ([], True)


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("step-000900.pt", 900),
        ("epoch=3-step=1200-loss=0.25.ckpt", 1200),
        ("gan256_00040.h5", 40),
        ("model-7-fid12.5.pt", 7),
        ("checkpoint-500/unet", 500),
        ("latest.pt", None),
        ("step-10k.pt", 10_000),
        ("ema-1.5M.pt", 1_500_000),
        ("step5model.pt", 5),
        ("model_5000_fp16.pt", 5000),
        ("G_5000_256x256.pt", 5000),
        ("ckpt-5000-v1.ckpt", 5000),
    ],
)
def test_steps_are_read_from_names(name, step):
    assert step_of(name) == step


@pytest.mark.parametrize(
    ("name", "pattern", "step"),
    [
        ("G_5000_256.pt", "G_*_256.pt", 5000),
        ("step_12_500.pt", "step_*.pt", 12_500),
        ("step-15000.pt", "step-*000.pt", 15_000),
        ("step-15000.pt", "step-1*.pt", 15_000),
        ("run-7/step-3.pt", "*.pt", 3),
    ],
)
def test_the_pattern_says_which_number_is_the_step(name, pattern, step):
    assert step_of(name, pattern) == step


@pytest.mark.parametrize(("field", "days"), [("7", {0}), ("5-7", {5, 6, 0}), ("*/7", {0})])
def test_seven_is_sunday(field, days):
    routine = WatchConfig(name="n", checkpoints="c", schedule=f"0 2 * * {field}")
    assert schedule_of(routine).day_of_week == days


@pytest.mark.parametrize(("hour", "due"), [(16, False), (18, True)])
def test_a_schedule_keeps_its_own_timezone(hour, due):
    schedule = schedule_of(WatchConfig(name="n", checkpoints="c", timezone="Asia/Tokyo"))
    zone = schedule.app.timezone
    schedule.nowfun = lambda: datetime(2030, 1, 1, hour, tzinfo=UTC).astimezone(zone)
    assert schedule.is_due(datetime(2030, 1, 1, 1, tzinfo=UTC)).is_due == due  # 02:00 is 17:00 UTC


def test_a_lock_keeps_out_others_while_its_holder_lives_and_not_after(tmp_path):
    store, inside, overlaps = LocalStore(tmp_path), [], []

    def hold():
        with locked(store, "x", lapse_seconds=1.5):
            inside.append(1)
            time.sleep(2.5)
            overlaps.append(len(inside))
            inside.pop()

    store.create("v1/locks/x/000000000007", b"of a holder that was killed")
    threads = [threading.Thread(target=hold) for _ in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert (overlaps, store.keys("v1/locks/")) == ([1, 1], [])


def test_real_beat_scores_a_bucket_once_across_restarts_and_rivals(cluster, bucket, real, webhook):
    configure(
        checkpoints=f"{bucket}/run/step-*.txt",
        schedule=4,
        settle_seconds=0,
        webhook=webhook.url,
        reference=str(real),
    )
    runs, store = open_store(bucket), cluster.workspace.store

    def points():
        return find_series(store, "run", None).points() if last_passes(store) else []

    runs.create("run/step-900.txt", b"0.9")
    cluster.workers(1)
    first = cluster.start("nightly")
    until(points)
    runs.create("run/step-1000.txt", b"0.2")
    until(lambda: len(points()) == 2)
    first.signal_all(9)
    runs.create("run/step-1100.txt", b"1.4")
    restarted = [cluster.start("nightly") for _ in range(2)]
    until(lambda: webhook.texts)
    told = time.time()
    until(lambda: (last := last_passes(store)["run"][0]).time > told and not last.scored)
    for process in restarted:
        process.terminate()
    assert [process.wait() for process in restarted] == [0, 0]
    assert [(point.step, bool(point.worse_than)) for point in points()] == [
        (900, False),
        (1000, False),
        (1100, True),
    ]
    assert ["step-1100.txt has FID" in text for text in webhook.texts] == [True]
    logged = [json.loads(line) for process in restarted for line in process.said().splitlines()]
    assert [entry["watch"] for entry in logged if "has FID" in entry["message"]] == ["run"]
    assert len(cluster.starts(0)) == len(cluster.lines("loads")) == 3


def test_the_guide(command):
    write_folder(Path("celeba"), pictures(40, 1, 64, 64))
    Path("runs/faces").mkdir(parents=True)
    for step in (900, 1000):
        torch.manual_seed(step)
        torch.save(DCGAN(4, 2).state_dict(), path := f"runs/faces/step-{step}.pt")
        os.utime(path, (time.time() - 99,) * 2)
    watch = guides.blocks("docs/nightly.md", "toml")[0]
    Path("fidfleet.toml").write_text(watch.replace("50000", "30") + "margin = 999\n")
    for arguments in guides.commands("docs/nightly.md"):
        if arguments != ["nightly"]:  # which never ends, and has its own test
            done = command(*arguments)
            assert done.returncode == 0, (arguments, done.stderr)
    rows = list(csv.DictReader(Path("history.csv").read_text().splitlines()))
    events = EventAccumulator("logs/fid").Reload().Scalars("fid/value")
    assert [(event.step, event.value) for event in events] == [
        (int(r["step"]), pytest.approx(float(r["fid"]))) for r in rows
    ]
    assert [event.step for event in events] == [900, 1000]
    best = min(rows, key=lambda row: float(row["fid"]))["checkpoint"]
    assert f"<strong>{best}</strong>" in Path("history.html").read_text()


def test_an_empty_store_option_leaves_a_watch_its_own(real, command):
    watch = 'name="w"\ncheckpoints="*.txt"\ngenerator="scripted:load"\nreference="real"\nsamples=9'
    Path("fidfleet.toml").write_text(f"[[watch]]\n{watch}\nsettle_seconds=0\nstore='own'")
    Path("1.txt").write_text("0")
    assert command("nightly", "--once", "--store", "", "--broker", "").returncode == 0
    assert len(list(Path("own").rglob("result.json"))) == 1
    assert "1.txt" in command("nightly", "history", "w", "--store", "").stdout


@pytest.mark.parametrize(("keys", "status"), [({}, 0), ({"margin": 0}, 3), ({"margin": "0.1%"}, 3)])
def test_a_rise_of_under_two_percent_is_by_default_no_regression(once, keys, status):
    configure(**keys)
    save("step-1.txt", "0.6")
    save("step-2.txt", "0.603")
    assert once(status)[0] == ["step-1.txt", "step-2.txt"]
