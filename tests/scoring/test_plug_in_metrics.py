"""Metrics from another package, starting with the manual's own example."""

import os
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import fidfleet
import guides
from cluster import until
from fidfleet import BadInput, JobFailed
from making import named_files, pictures, write_files
from oracles import tiny_features

MODULE, IN_MEMORY = guides.blocks("docs/extending.md", "python")[:2]
(PROJECT,) = guides.blocks("docs/extending.md", "toml")
SAMPLES, REFERENCE = pictures(21), pictures(30, seed=1)
SAMPLES[:7] //= 2

MORE = """
import torch

def describe(images, samples):
    return torch.tensor([[s.index, len(s.name), len(s.caption or "")] for s in samples])

SEEN = fidfleet.SampleOutput("seen", describe)

def record(inputs):
    seen[:] = inputs.samples.samples, inputs.samples.rows(SEEN)
    return 0

seen = []
RECORD = fidfleet.Metric("record", record, outputs=(SEEN,), needs_names=True)
BOTH = fidfleet.Metric(
    "both", lambda i: i.reference.rows(EDGES).mean(), outputs=(EDGES,), needs_reference_images=True
)
SHORT = fidfleet.SampleOutput("short", lambda images, samples: torch.zeros(1))
TOO_FEW = fidfleet.Metric("too-few", lambda inputs: 0, outputs=(SHORT,))
RAISES = fidfleet.Metric("raises", lambda inputs: 1 / 0)
NAN = fidfleet.Metric("nan", lambda inputs: float("nan"))
UNDECLARED = fidfleet.Metric("undeclared", lambda inputs: inputs.samples.rows(EDGES).mean())
NAMELESS = fidfleet.Metric("nameless", lambda inputs: len(inputs.samples.samples))
"""
MORE_NAMES = ["record", "both", "too-few", "raises", "nan", "undeclared", "nameless"]


def install(folder, module=MODULE + MORE):
    """As pip leaves a package."""
    points = tomllib.loads(PROJECT)["project"]["entry-points"]["fidfleet.metrics"]
    points |= {name: f"my_metrics:{name.upper().replace('-', '_')}" for name in MORE_NAMES}
    lines = ["[fidfleet.metrics]", "broken = my_metrics:np", *map(" = ".join, points.items())]
    sys.modules.pop("my_metrics", None)
    files = {
        "my_metrics.py": module,
        "my_metrics-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: my-metrics\nVersion: 1",
        "my_metrics-1.dist-info/entry_points.txt": "\n".join(lines),
    }
    return write_files(folder, files)


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(install(tmp_path / "site"))
    yield tmp_path / "site"
    sys.modules.pop("my_metrics", None)


def in_classes(folder, dim=7):
    """The first `dim` images, which have half the contrast, are in a class of their own."""
    files = enumerate(named_files(SAMPLES).items())
    return write_files(Path(folder), {f"{'ab'[i >= dim]}/{n}": data for i, (n, data) in files})


def edges(images):
    return np.abs(np.diff(images.astype(float), axis=2)).mean(axis=(1, 2, 3))


def assert_right(metrics):
    gap = np.linalg.norm(tiny_features(SAMPLES).mean(0) - tiny_features(REFERENCE).mean(0))
    assert metrics["gap"].value == pytest.approx(gap, rel=1e-5)
    assert metrics["sharpness"].value == pytest.approx(edges(SAMPLES).mean())
    assert metrics["sharpness"].stderr == pytest.approx(edges(SAMPLES).std(ddof=1) / 21**0.5)
    assert metrics["blurriest"].value == pytest.approx(edges(SAMPLES[:7]).mean())


def test_the_manuals_example(real, command):
    in_classes("samples")
    listing, scoring, _ = guides.commands("docs/extending.md")
    assert "Distance between the mean features" in command(*listing).stdout
    assert f"{edges(SAMPLES).mean():.1f} (95% interval" in command(*scoring).stdout
    result = fidfleet.score("samples", reference=real, metrics=scoring[-1], shard_size=8)
    assert_right(result.metrics)
    assert list(result.metrics) == ["fid", "blurriest", "gap", "sharpness"]
    exec(IN_MEMORY, {})


def test_on_a_fleet_only_workers_with_the_same_plug_in_run_it(cluster, real, site, tmp_path):
    request = dict(reference=real, metrics="gap,sharpness,blurriest", shard_size=8)
    request |= dict(samples=in_classes("samples"), **cluster.settings)
    revised = install(tmp_path / "revised", MODULE.replace("edge_strength)", "edge_strength, 2)"))

    def start(*folders):
        path = os.pathsep.join([cluster.environment["PYTHONPATH"], *map(str, folders)])
        cluster.worker(environment={"PYTHONPATH": path})

    start()
    start(revised)
    with pytest.raises(JobFailed, match="Every worker has refused"):
        fidfleet.score(**request)
    start(site)
    until(lambda: len(cluster.fleet().workers) == 3)
    (job,) = (each.job for each in cluster.workspace.log.open_rounds())
    assert_right(fidfleet.wait(job, **cluster.settings).metrics)
    refusals = " ".join(event.message for event in cluster.events(job))
    assert ("Install the package" in refusals, "another revision" in refusals) == (True, True)


def test_compare_follows_a_metrics_direction_and_pairs_it(real, command):
    def scored(shift):
        request = dict(generator="scripted:load", n=40, options={"shift": shift})
        fidfleet.score(**request, reference=real, save_samples=f"{shift}.npz")
        result = fidfleet.score(**request, reference=real, metrics="sharpness,kid")
        return result, edges(np.load(f"{shift}.npz")["arr_0"])

    (a, sharp), (b, blurred) = scored(0.0), scored(0.5)
    found = fidfleet.compare(a, b, metric="sharpness")
    assert (found.verdict, found.paired) == ("a", True)
    assert found.difference == pytest.approx(sharp.mean() - blurred.mean(), rel=1e-4)
    assert found.stderr == pytest.approx((sharp - blurred).std(ddof=1) / 40**0.5, rel=1e-4)
    assert "b is better" in command("compare", b.job, a.job, "--metric", "sharpness").stdout
    for metric, said in (("kid", "no error bar"), ("gap", "--metrics gap"), ("fdi", "Unknown")):
        with pytest.raises(BadInput, match=said):
            fidfleet.compare(a, b, metric=metric)


def test_generated_samples_carry_their_label_and_caption(real):
    Path("prompts.txt").write_text("a cat\nthe dog\n")
    request = dict(
        generator="scripted:load", n=7, classes=3, prompts="prompts.txt", metrics="record"
    )
    fidfleet.score(**request, reference=real, shard_size=4, batch_size=3)
    samples, on_workers = sys.modules["my_metrics"].seen
    captions = ["a cat", "the dog"] * 4
    assert samples == [fidfleet.Sample(i, f"00000{i}", i % 3, captions[i]) for i in range(7)]
    assert on_workers.tolist() == [[i, 6, len(captions[i])] for i in range(7)]


def test_the_same_bytes_under_other_names_are_not_taken_from_the_store(real):
    def blurriest(folder):
        result = fidfleet.score(folder, reference=real, metrics="blurriest,record", shard_size=7)
        return result.metrics["blurriest"].value

    assert blurriest(in_classes("first")) == pytest.approx(edges(SAMPLES[:7]).mean())
    assert blurriest(in_classes("second", 14)) == pytest.approx(edges(SAMPLES[:14]).mean())
    assert sys.modules["my_metrics"].seen[0][13] == fidfleet.Sample(13, "a/0013.png", "a")
    twice = np.concatenate([SAMPLES[:7]] * 2)
    fidfleet.score(twice, reference=real, metrics="record", shard_size=7)
    assert sys.modules["my_metrics"].seen[1][:, 0].tolist() == list(range(14))


def test_an_output_is_computed_once_for_each_revision_and_set_that_needs_it(real, site):
    def scored(metrics):
        return fidfleet.score(SAMPLES, reference=real, metrics=metrics, shard_size=10)

    scored("fid")
    assert (scored("sharpness").shards.computed, scored("sharpness,gap").shards.computed) == (3, 0)
    both = scored("both")
    assert both.shards.computed == 3
    assert both.metrics["both"].value == pytest.approx(edges(REFERENCE).mean())
    doubled = MODULE.replace("return images", "return 2 * images")
    install(site, doubled.replace("edge_strength)", "edge_strength, revision=2)"))
    assert scored("sharpness").metrics["sharpness"].value == pytest.approx(
        2 * edges(SAMPLES).mean()
    )
    before = scored("gap").metrics["gap"].value
    install(
        site, MODULE.replace("return np.l", "return -np.l").replace("gap, s", "gap, revision=2, s")
    )
    assert scored("gap").metrics["gap"].value == -before


def test_a_result_outlives_its_plug_in(real, site, command):
    job = fidfleet.score(SAMPLES, reference=real, metrics="sharpness").job
    sys.path.remove(str(site))
    assert f"{edges(SAMPLES).mean():.3f}" in command("status", job).stdout
    assert command("report", job).returncode == command("store", "check", "--data").returncode == 0


@pytest.mark.parametrize(
    ("metric", "said"),
    [
        ("broken", "not a fidfleet.Metric"),
        ("too-few", "one row for each image"),
        ("raises", "The metric raises failed (ZeroDivisionError"),
        ("nan", "NaN"),
        ("undeclared", "`outputs`"),
        ("nameless", "needs_names=True"),
    ],
)
def test_a_faulty_plug_in_gets_one_clear_error(real, command, metric, said):
    done = command("score", real, "--reference", real, "--metrics", metric)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert said in done.stderr


def test_scores_of_two_revisions_are_neither_compared_nor_put_on_one_board(real, site, command):
    np.save("fake.npy", SAMPLES)
    before = fidfleet.score(SAMPLES, reference=real, metrics="sharpness")
    command(*f"board create b --reference {real} -n 21 --metrics sharpness".split())
    assert command(*["board", "submit", "b", "fake.npy", "--name", "first"]).returncode == 0
    install(site, MODULE.replace("edge_strength)", "edge_strength, revision=0)"))
    after = fidfleet.score(SAMPLES, reference=real, metrics="sharpness")
    with pytest.raises(BadInput, match=f"{before.job} has no current sharpness"):
        fidfleet.compare(before, after, metric="sharpness")
    assert fidfleet.compare(before, after).verdict == "tie"
    assert (
        "has been revised"
        in command(*["board", "submit", "b", "fake.npy", "--name", "second"]).stderr
    )


def test_two_outputs_cannot_share_a_name(real, site):
    twin = 'fidfleet.SampleOutput("edges", lambda images, samples: images[:, 0, 0, 0])'
    install(site, f"{MODULE}\nOTHER = fidfleet.Metric('other', len, outputs=({twin},))")
    with pytest.raises(BadInput, match="the same name"):
        fidfleet.score(SAMPLES, reference=real, metrics="sharpness")
