"""A healthy fleet: real Redis, a real S3 server and worker processes that share no disk."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import fidfleet
from cluster import fid, until
from fidfleet_storage.backends.store import open_store
from fidfleet_workers.generators.dcgan import DCGAN
from making import pictures, write_files


def test_two_workers_give_the_one_process_score_with_inception(cluster, real, torchvision_weights):
    torch.manual_seed(0)
    torch.save({"gen": DCGAN(8, 4).state_dict()}, "g.pt")
    request = dict(generator="dcgan", checkpoint="g.pt", n=12, reference=real, reference_count=8)
    request |= dict(protocol="torchvision", weights=torchvision_weights)
    workers = cluster.workers(2)
    spread = fidfleet.score(**request, **cluster.settings, shard_size=4, batch_size=2)
    assert spread.shards.computed == 5
    assert all(
        "Loading the generator" in worker.said() or "Finished" in worker.said()
        for worker in workers
    )
    assert all(worker.said().count("Loading the generator") <= 1 for worker in workers)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    alone = fidfleet.score(**request, shard_size=4, batch_size=2)
    torch.set_num_threads(threads)
    assert spread.fid == pytest.approx(alone.fid, rel=1e-9)
    recut = fidfleet.score(**request, **cluster.settings, shard_size=7, batch_size=3)
    assert recut.fid == pytest.approx(alone.fid, rel=1e-4)
    again = fidfleet.score(**request, **cluster.settings, shard_size=4, batch_size=2)
    assert (again.fid, again.shards.computed, again.shards.reused) == (spread.fid, 0, 5)


def test_a_detached_job_scores_the_bytes_that_were_submitted(cluster, job, undisturbed, real):
    expected = undisturbed(shift=0.5)
    Path("g.txt").write_text("0.5")
    name = cluster.start(*job("--checkpoint", "g.txt", "--detach")).result()["job"]
    Path("g.txt").write_text("9")
    real.rename("gone")
    waiting = fidfleet.status(name, **cluster.settings)
    assert (waiting.state, waiting.progress.shards_done, waiting.progress.shards_total) == (
        "running",
        0,
        7,
    )
    assert "No worker" in waiting.message
    cluster.workers(1)
    assert "orchestrator" in fidfleet.status(name, **cluster.settings).message
    cluster.start("orchestrator")
    until(lambda: fidfleet.status(name, **cluster.settings).state == "done")
    done = cluster.start("status", name, "--json").result()
    assert done["metrics"]["fid"]["value"] == expected
    assert done["shards"] == {"computed": 7, "reused": 0}
    until(lambda: not cluster.workspace.log.open_rounds())


def test_jobs_share_a_reference_take_turns_by_priority_and_keep_their_models(cluster, real):
    def submit(shift, n, **options):
        request = dict(generator="scripted:load", options={"shift": shift}, reference=real)
        return fidfleet.submit(**request, n=n, shard_size=10, **cluster.settings, **options)

    sweep = [submit(shift / 10, 50) for shift in range(5)]
    small, urgent, elsewhere = (
        submit(-0.1, 10),
        submit(-0.2, 60, priority=1),
        submit(-0.3, 10, queue="big"),
    )
    (worker,) = cluster.workers(1)
    cluster.start("orchestrator"), cluster.start("orchestrator")
    until(lambda: [each.job for each in cluster.workspace.log.open_rounds()] == [elsewhere])
    assert all(fidfleet.status(name, **cluster.settings).result for name in (*sweep, small, urgent))
    loads = [float(line[1]) for line in cluster.lines("loads")]
    assert loads[:2] == [-0.2, -0.1]
    assert len(loads) == 7
    started = [json.loads(line) for line in worker.said().splitlines() if '"Started"' in line]
    assert sum(entry["shard"] != "reduce" for entry in started) == 3 + 25 + 1 + 6
    assert "--queue big" in fidfleet.status(elsewhere, **cluster.settings).message
    cluster.workers(1, "--queue", "big")
    assert fidfleet.wait(elsewhere, **cluster.settings).samples.count == 10


def test_cancel_keeps_finished_shards_and_retry_goes_on(cluster, job, undisturbed):
    (cluster.script / "hold-20").touch()
    cluster.workers(1)
    attached = cluster.start(*job())
    until(lambda: cluster.starts(20))
    (name,) = [each.job for each in cluster.workspace.log.open_rounds()]
    assert cluster.start("cancel", name, "--json").result()["state"] == "cancelled"
    assert (attached.wait(), "cancelled" in attached.said()) == (1, True)
    (cluster.script / "hold-20").unlink()
    until(lambda: not cluster.fleet().busy)
    assert not cluster.starts(30)
    assert cluster.start("retry", name, "--json").result()["state"] == "running"
    assert fid(cluster.start("wait", name, "--json")) == undisturbed()
    assert len(cluster.starts(0)) == 1

    store = cluster.workspace.store
    store.delete(store.keys("v1/shards/")[0])  # a finished job is mended by asking for it again
    assert cluster.start(*job()).result()["shards"] == {"computed": 1, "reused": 6}
    assert len(store.keys("v1/shards/")) == 14


LEVELS = {
    "mine.py": "import torch, knobs\nopen('imported', 'w')\ndef load(checkpoint, device):\n"
    "    return lambda batch: torch.full((len(batch), 3, 8, 8), knobs.LEVEL, dtype=torch.uint8)\n",
    "knobs.py": "LEVEL = 10\n",
}


def test_workers_run_only_allowed_code_and_never_a_stale_copy(cluster, real, tmp_path, monkeypatch):
    monkeypatch.setenv("FIDFLEET_LEASE_SECONDS", "3")
    monkeypatch.chdir(here := write_files(tmp_path / "here", LEVELS))
    there = write_files(tmp_path / "there", LEVELS)

    def score(**options):
        return fidfleet.score(
            generator="mine:load", n=4, reference=real, **cluster.settings, **options
        ).fid

    def expected(level):
        return pytest.approx(
            fidfleet.score(np.full((4, 8, 8, 3), level, np.uint8), reference=real).fid
        )

    strict = cluster.worker(folder=there)
    with pytest.raises(fidfleet.JobFailed, match="--allow-generator mine"):
        score()
    with pytest.raises(fidfleet.JobFailed, match="--allow-code"):
        score(code=".")
    assert not (there / "imported").exists()
    strict.terminate()
    strict.wait()

    cluster.worker("--allow-generator", "mine", "--allow-code", folder=there)
    assert score() == expected(10)
    write_files(here, {"knobs.py": "LEVEL = 90\n"})
    with pytest.raises(fidfleet.JobFailed, match="code of knobs"):
        score()
    assert score(code=".") == expected(90)
    for folder in (here, there):
        write_files(folder, {"knobs.py": "LEVEL = 50\n"})
    assert score() == expected(50)
    assert not (here / "imported").exists()  # planning imports nothing


def test_workers_read_s3_inputs_themselves_and_report_bad_input_at_once(cluster, real, bucket):
    def upload(images):
        np.save(buffer := io.BytesIO(), images)
        open_store(bucket).delete("set.npy")
        open_store(bucket).create("set.npy", buffer.getvalue())

    upload(pictures(12))
    stale = fidfleet.submit(f"{bucket}/set.npy", reference=f"{bucket}/set.npy", **cluster.settings)
    upload(pictures(12, seed=2))
    cluster.workers(1)
    with pytest.raises(fidfleet.JobFailed, match=r"set\.npy changed"):
        fidfleet.wait(stale, **cluster.settings)
    result = fidfleet.score(f"{bucket}/set.npy", reference=f"{bucket}/set.npy", **cluster.settings)
    assert result.fid == pytest.approx(0, abs=1e-6)
    assert not cluster.workspace.store.keys("v1/chunks/")

    (real / "0007.png").write_bytes(b"")
    failed = cluster.start("score", real, "--reference", real)
    assert failed.wait() == 1
    assert "0007.png is empty" in failed.said()
    assert "Traceback" not in failed.said()


def test_idle_workers_share_one_shard_without_changing_its_score_or_its_reuse(cluster, real):
    request = dict(generator="scripted:load", n=200, reference=real, batch_size=20)
    fidfleet.score(real, reference=real, batch_size=20, store=cluster.settings["store"])
    cluster.workers(2)
    shared = fidfleet.score(**request, **cluster.settings)
    assert (len(cluster.lines("batches")), cluster.starts(0) != cluster.starts(100)) == (10, True)
    assert shared.fid == pytest.approx(fidfleet.score(**request).fid, rel=1e-9)
    again = fidfleet.score(**request, metrics="mind", store=cluster.settings["store"])
    assert (again.job != shared.job, again.shards.computed) == (True, 0)
    assert not [key for key in cluster.workspace.store.keys("v1/shards/") if "/part-" in key]
