"""Sweeps and watches with forecasts, on real workers."""

import runpy
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import fidfleet
import guides
import tunable
from cluster import until
from making import write_files


def test_the_demos_gan_and_workers_that_keep_their_models_through_a_kill(cluster):
    cluster.workers(2, "--allow-generator", "tunable")
    runpy.run_path(str(guides.ROOT / "examples/digits.py"))["prepare"](Path("demo"), steps=60)
    line = "sweep --generator dcgan --checkpoint demo/*.pt -n 800 --shard-size 200 --json"
    found = cluster.start(
        *line.split(), "--reference", "demo/digits.npy", "--out", "gan.html"
    ).result()
    request = dict(generator="dcgan", n=800, reference="demo/digits.npy", shard_size=200)
    alone = {c: fidfleet.score(**request, checkpoint=f"demo/{c}.pt") for c in ("early", "late")}
    best = min(alone.values(), key=lambda result: result.fid)
    assert (found["best"]["job"], found["samples"]) == (best.job, 1000)
    assert found["best"]["metrics"]["fid"]["value"] == pytest.approx(best.fid, rel=1e-4)
    assert "FID against checkpoint" in Path("gan.html").read_text()

    np.save("real.npy", tunable.real_images())
    write_files(Path("run"), {"1.txt": "0.0", "2.txt": "0.9", "3.txt": "junk"})
    line = "sweep --generator tunable:load --checkpoint run/* --grid shift=-0.3,0,0.3,0.6 --json"
    arguments = *line.split(), "-n", 800, "--shard-size", 100, "--reference", "real.npy"
    (cluster.script / "hold-400").touch()
    killed = cluster.start(*arguments)
    until(lambda: cluster.starts(400))
    killed.kill()
    (cluster.script / "hold-400").unlink()
    found = cluster.start(*arguments).result()
    assert (found["best"]["checkpoint"], found["best"]["options"]) == ("run/1.txt", {"shift": 0})
    assert Counter(cell["outcome"] for cell in found["cells"]) == dict(best=1, worse=7, failed=4)
    assert max(Counter(tuple(line[1:]) for line in cluster.lines("batches")).values()) == 1
    assert len(cluster.lines("loads")) <= 6  # where each of the 9 jobs could have cost two
