"""--forecast, and comparisons of forecasts and of groups of runs."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch

import fidfleet
from fidfleet import BadInput
from making import pictures, write_folder
from oracles import fid_of_features, tiny_features

REFERENCE = pictures(150, seed=1)


def generated(shift=0.3, **request):
    defaults = dict(generator="scripted:load", options={"shift": shift}, n=100, reference=REFERENCE)
    return fidfleet.score(**defaults | request)


def forecast(rows, reference, target, classes=None):
    sets = fidfleet.InMemoryFeatures(rows, classes=classes), reference
    inputs = fidfleet.MetricInputs(*sets, forecast=target)
    return [fidfleet.find_metric(name).evaluate(inputs) for name in ("fid", "fid-forecast")]


@pytest.mark.parametrize(("classes", "reference_count"), [(None, 3000), (50, 40), (50, 3000)])
def test_a_forecast_finds_the_score_of_the_whole_population(classes, reference_count):
    """The features are heavy-tailed, with a falling spectrum and 50 distinct classes."""
    state = np.random.RandomState(0)
    centres, scales = state.randn(50, 96), np.arange(1, 97) ** -0.3

    def draw(count):
        labels = np.arange(count) % 50 if classes else state.randint(50, size=count)
        return (state.standard_t(9, (count, 96)) + centres[labels]) * scales

    population, reference = draw(6000), draw(reference_count) * 1.05
    truth, shared = fid_of_features(population, reference), fidfleet.InMemoryFeatures(reference)
    plain, found = zip(
        *(forecast(r, shared, 6000, classes) for r in np.split(population, 60)), strict=True
    )
    gap = np.mean([each.value for each in plain]) - truth
    assert abs(np.mean([each.value for each in found]) - truth) < 0.05 * gap
    assert sum(each.interval[0] < truth < each.interval[1] for each in found) >= 52


def test_a_forecast_for_the_count_at_hand_is_the_score_itself():
    rows = np.random.RandomState(0).randn(2, 100, 20)
    plain, found = forecast(rows[0] + 1, fidfleet.InMemoryFeatures(rows[1]), 100)
    assert (found.value, found.stderr) == pytest.approx((plain.value, plain.stderr), rel=1e-3)


def test_the_command_labels_a_forecast_and_leaves_fid_as_it_is(command, shown, real):
    line = f"score --generator scripted:load --reference {real} --shard-size 100 -n"
    plain, found = shown(f"{line} 200"), shown(f"{line} 200 --forecast 3000")
    assert found["metrics"]["fid"] == plain["metrics"]["fid"]
    assert (found["shards"]["computed"], found["job"] != plain["job"]) == (0, True)
    low, high = found["metrics"]["fid-forecast"]["interval"]
    assert (
        low
        < shown(f"{line} 3000")["metrics"]["fid"]["value"]
        < high
        < plain["metrics"]["fid"]["interval"][1]
    )
    text = command(*f"{line} 200 --forecast 3000".split()).stdout
    assert "forecast for 3,000 samples" in text and "is a prediction from 200 samples" in text
    assert "forecast" in command("list").stdout
    assert command("report", found["job"]).returncode == 0
    assert "Forecast for 3,000 samples" in Path("report.html").read_text()
    labels = fidfleet.figures(found["job"])["counts"].axes[0].get_legend_handles_labels()[1]
    assert f"forecast, {found['metrics']['fid-forecast']['value']:.2f} at 3,000" in labels


def test_it_is_the_same_for_statistics_further_protocols_and_images_in_memory():
    samples, features = pictures(90) // 2, tiny_features(REFERENCE)
    np.savez("stats.npz", mu=features.mean(0), sigma=np.cov(features.T))
    both = fidfleet.score(samples, reference=REFERENCE, forecast=900, protocol="tiny-other,tiny")
    scorer = fidfleet.Scorer(REFERENCE, forecast=900)
    scorer.update(torch.from_numpy(samples))
    stored = fidfleet.score(samples, reference="stats.npz", protocol="tiny", forecast=900)
    expected = pytest.approx(both.flat_dict()["tiny/fid-forecast"], rel=1e-4)
    assert [r.metrics["fid-forecast"].value for r in (scorer.compute(), stored)] == [expected] * 2


@pytest.mark.parametrize(
    ("request_", "said"),
    [
        (dict(n=62, forecast=1000), "needs 63 samples"),
        (dict(n=1999, forecast=50_000, protocol="wide"), "needs 2,000 samples"),
        (dict(n=2500, forecast=50_000, classes=1000), "1,000 classes, it needs 3,000 samples"),
        (dict(forecast=99), "below the 100 samples"),
        (dict(metrics="fid-forecast"), "as in --forecast 50000"),
    ],
)
def test_what_cannot_be_forecast_is_refused_before_sampling(request_, said, tmp_path, monkeypatch):
    monkeypatch.setenv("SCRIPT", str(tmp_path))
    with pytest.raises(BadInput, match=said):
        generated(**request_)
    assert not (tmp_path / "batches").exists()


def test_a_board_takes_no_forecast(command, real):
    create = "board", "create", "b", "--reference", real, "-n", 100
    assert "takes no forecasts" in command(*create, "--metrics", "fid-forecast").stderr
    assert command(*create, "--forecast", 1000).returncode == 2


def test_prompts_must_be_in_an_order_whose_start_is_typical():
    prompts = [f"a {kind} number {i % 9}" for kind in ("cat", "car", "tree") for i in range(300)]
    Path("sorted.txt").write_text("\n".join(prompts))
    Path("mixed.txt").write_text("\n".join(random.Random(0).sample(prompts, 900)))
    with pytest.raises(BadInput, match="Shuffle the file"):
        generated(prompts="sorted.txt", forecast=900)
    assert "fid-forecast" in generated(prompts="mixed.txt", forecast=900).metrics


def test_forecasts_compare_in_pairs_at_any_counts_and_after_gc(shown, tmp_path):
    base, worse = generated(forecast=2000), generated(0.31, forecast=2000)
    found = shown(f"compare {base.job} {worse.job} --metric fid-forecast")
    assert (found["metric"], found["paired"], found["verdict"]) == ("fid-forecast", True, "a")
    assert found["stderr"] < base.metrics["fid-forecast"].stderr / 10
    full, other = generated(n=2000), generated(0.31, n=2000)
    assert found["interval"][0] < full.fid - other.fid < found["interval"][1]
    mixed = fidfleet.compare(generated(), full, forecast=2000)  # worked out from its features
    assert (mixed.a.score, mixed.b.score) == (base.metrics["fid-forecast"], full.metrics["fid"])
    assert mixed.verdict == "tie"
    for partial in tmp_path.rglob("partial*"):
        partial.unlink()
    assert fidfleet.compare(base, worse, forecast=2000).stderr == found["stderr"]


def test_a_small_gap_between_single_runs_is_said_to_be_within_retraining():
    for name, shift in (("a", 0.3), ("b", 0.301), ("c", 0.4)):
        Path(name).write_text(str(shift))
    a, b, c = (generated(0.0, checkpoint=name) for name in "abc")
    close, far = fidfleet.compare(a, b), fidfleet.compare(a, c)
    assert (close.verdict, close.within_retraining, far.within_retraining) == ("a", True, False)
    assert "training again" in close.notes[0] and not far.notes
    assert not fidfleet.compare(a, generated(0.001, checkpoint="a")).notes  # one set of weights


def test_groups_of_runs_get_welchs_interval(command):
    runs = []
    for number, shift in enumerate([0.30, 0.36, 0.33, 0.34, 0.42, 0.37, 0.39]):
        Path(f"run{number}").write_text(str(shift))
        runs.append(generated(0.0, checkpoint=f"run{number}", n=400, name=f"r{number}"))
    found = fidfleet.compare(runs[:3], runs[3:])
    welch = scipy.stats.ttest_ind(
        *([r.fid for r in g] for g in (runs[:3], runs[3:])), equal_var=False
    )
    assert found.interval == pytest.approx(
        tuple(welch.confidence_interval()), abs=found.stderr / 20
    )
    assert (found.verdict, found.covers_retraining) == ("tie", True)
    assert fidfleet.compare(runs[0], runs[3]).verdict == "a"
    line = "compare", "r0", "r1", "r2", "vs", "r3", "r4", "r5", "r6"
    assert json.loads(command(*line, "--json").stdout)["difference"] == found.difference
    assert "the mean of 4 runs" in command(*line).stdout
    lone = fidfleet.compare(runs[0], runs[3:])
    assert lone.stderr == pytest.approx(
        np.std([r.fid for r in runs[3:]], ddof=1) * 1.25**0.5, rel=0.02
    )
    assert "given twice" in command("compare", "r0", "r0", "vs", "r1").stderr
    assert "A1 A2 vs B1 B2" in command("compare", "r0", "r1", "r2").stderr
    seeds = [generated(0.0, checkpoint="run0", n=400, seed=seed) for seed in (1, 2)]
    assert not fidfleet.compare(seeds, runs[3:]).covers_retraining


def test_files_can_be_forecast_from_a_subsample(tmp_path):
    folder = write_folder(tmp_path / "set", pictures(600) // 2)
    whole, part = (
        fidfleet.score(folder, reference=REFERENCE, **o) for o in ({}, dict(n=100, forecast=600))
    )
    low, high = part.metrics["fid-forecast"].interval
    assert low < whole.fid < high
