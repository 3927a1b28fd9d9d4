"""The error bar, the other metrics, and copy detection."""

import io
from pathlib import Path

import numpy as np
import prdc
import pytest
import scipy.linalg
import scipy.special
import scipy.stats
import torch
import torch_fidelity
from PIL import Image
from sklearn.datasets import load_digits
from torch_fidelity.metric_kid import kid_features_to_metric

import fidfleet
from fidfleet import BadInput
from fidfleet.metrics import neighbours
from fidfleet.metrics.builtin import kid
from fidfleet.results.finished import find_job
from fidfleet_storage.backends.store import open_store
from fidfleet_storage.records.sets import Output
from fidfleet_storage.repositories.outputs import read_output
from fidfleet_workers.networks.inception import classifier
from making import pictures
from oracles import fid_of_features, tiny_features

REFERENCE = pictures(150, seed=1)
OVERLAP = "precision,recall,density,coverage"


def in_memory(metric, rows, weights):
    features = fidfleet.InMemoryFeatures(rows)
    inputs = fidfleet.MetricInputs(features, features, weights=lambda: weights)
    return fidfleet.find_metric(metric).evaluate(inputs)


def values(result):
    return {name: metric.value for name, metric in result.metrics.items()}


def test_is_kid_precision_recall_and_sfid_match_torch_fidelity(cifar, standin_weights, tmp_path):
    samples, reference = cifar("test", 3), cifar("train", 2)  # sorted by class
    result = fidfleet.score(
        samples,
        reference=reference,
        protocol="tensorflow",
        weights=standin_weights,
        metrics="is,kid,precision,recall,sfid",
        shard_size=16,
    )
    peer = torch_fidelity.calculate_metrics(
        input1=str(samples),
        input2=str(reference),
        samples_find_deep=True,
        isc=True,
        kid=True,
        kid_subset_size=20,
        prc=True,
        feature_extractor="inception-v3-compat",
        feature_layer_prc="2048",
        feature_extractor_weights_path=str(standin_weights),
        cuda=False,
        cache=False,
        batch_size=8,
        verbose=False,
    )
    found = values(result)
    assert found["is"] == pytest.approx(peer["inception_score_mean"], rel=1e-5)
    assert result.metrics["is"].details["deviation"] == pytest.approx(
        peer["inception_score_std"], rel=1e-4
    )
    assert found["kid"] == pytest.approx(peer["kernel_inception_distance_mean"], abs=1e-6)
    assert result.metrics["kid"].details["subset_size"] == 20
    assert found["precision"] != found["recall"]
    assert (found["precision"], found["recall"]) == pytest.approx(
        (peer["precision"], peer["recall"])
    )

    store = open_store(str(tmp_path / "store"))
    job, spatial = find_job(store, result.job), Output("spatial", result.protocol.id)
    rows = [
        np.concatenate([read_output(store, shard.id, spatial).rows for shard in images.shards])
        for images in (job.samples, job.reference)
    ]
    assert found["sfid"] == pytest.approx(fid_of_features(*rows), rel=1e-6)


def test_the_inception_score_of_a_sorted_set_is_that_of_a_shuffled_one(standin_weights):
    # Features that the real last layer takes, with confidence, for ten classes in turn.
    features = (classifier(standin_weights)[:10] * 10).numpy().repeat(100, axis=0)

    def score(rows):
        return in_memory("is", rows, standin_weights)

    ordered, shuffled = score(features), score(np.random.RandomState(0).permutation(features))
    assert ordered.value > 8
    assert abs(ordered.value - shuffled.value) < shuffled.details["deviation"]


def test_adms_inception_score_takes_blocks_of_5000_in_order(standin_weights):
    last_layer = classifier(standin_weights).double().numpy()
    features = (last_layer[:12] * 10).repeat(1000, axis=0)  # sorted by class
    found = {name: in_memory(name, features, standin_weights) for name in ("is", "is-adm")}
    blocks = np.split(scipy.special.softmax(features @ last_layer.T, axis=1), [5000, 10_000])
    scores = [np.exp(scipy.stats.entropy(p, p.mean(0), axis=1).mean()) for p in blocks]
    assert found["is-adm"].value == pytest.approx(np.mean(scores))
    assert found["is-adm"].value < found["is"].value / 2


def test_sfid_added_later_names_its_device_too_and_is_of_the_same_samples(
    standin_weights, monkeypatch
):
    Path("noisy.py").write_text(
        "import torch\ndef load(checkpoint, device):\n"
        "    return lambda batch: torch.randn(len(batch), 3, 5, 5).tanh()\n"
    )
    request = dict(generator="noisy:load", n=4, reference=REFERENCE[:2])
    request |= dict(protocol="tensorflow", weights=standin_weights)
    at_once = fidfleet.score(**request, batch_size=3, metrics="sfid,is-adm", store="other")
    fidfleet.score(**request, batch_size=3)
    monkeypatch.setattr("fidfleet_workers.runtime.devices.device_name", lambda device: "another")
    later = fidfleet.score(**request, batch_size=1, metrics="sfid,is-adm")
    assert later.devices == ("another", "cpu")
    assert values(later) == pytest.approx(values(at_once), rel=1e-5)


def test_the_neighbour_metrics_match_prdc_across_blocks(monkeypatch):
    monkeypatch.setattr(neighbours, "BLOCK", 64)
    samples = (pictures(170) * 0.9).astype(np.uint8)
    found = values(fidfleet.score(samples, reference=REFERENCE, metrics=OVERLAP))
    for k, names in ((3, ("precision", "recall")), (5, ("density", "coverage"))):
        expected = prdc.compute_prdc(tiny_features(REFERENCE), tiny_features(samples), k)
        assert [found[name] for name in names] == pytest.approx([expected[name] for name in names])
        assert all(0 < found[name] != 1 for name in names)


@pytest.mark.parametrize("counts", [(1000, 1000), (2300, 1100), (12_000, 9000)])
def test_kid_matches_torch_fidelity_whether_or_not_its_subsets_overlap(counts, monkeypatch):
    monkeypatch.setattr(kid, "_SUBSETS", 10)
    random = np.random.RandomState(0)
    rows = [random.rand(count, 16).astype(np.float32) ** (1 + i) for i, count in enumerate(counts)]
    found = kid.KID.evaluate(fidfleet.MetricInputs(*map(fidfleet.InMemoryFeatures, rows)))
    peer = kid_features_to_metric(*(torch.tensor(each).double() for each in rows), kid_subsets=10)
    ours = found.value, found.details.get("deviation", 0)
    assert ours == pytest.approx(tuple(peer.values()), abs=2e-7)


def test_a_collapsed_generator_loses_recall_and_keeps_precision():
    found = values(
        fidfleet.score(REFERENCE[[0, 1] * 20], reference=REFERENCE, metrics=f"{OVERLAP},copies")
    )
    assert (found["precision"], found["recall"], found["duplicates"]) == (1, 2 / 150, 1)


@pytest.mark.parametrize("images", [REFERENCE, REFERENCE[[0, 1, 2] * 5]])
def test_identical_sets_have_full_precision_and_recall_and_a_negative_kid(images):
    result = fidfleet.score(images, reference=images, metrics="precision,recall,kid")
    assert (values(result)["precision"], values(result)["recall"]) == (1, 1)
    assert values(result)["kid"] < 0
    assert any("KID is an unbiased estimate" in note for note in result.notes)
    assert result.metrics["kid"].details["subset_size"] == len(images)


def test_extrapolation_removes_the_bias_of_the_sample_count():
    result = fidfleet.score(pictures(2000), reference=pictures(20_000, seed=1), metrics="fid-inf")
    curve = {int(name[3:]): value for name, value in result.metrics["fid-inf"].details.items()}
    assert (len(curve), min(curve), max(curve)) == (15, 200, 2000)
    assert curve[2000] == pytest.approx(result.fid)
    assert abs(values(result)["fid-inf"]) < result.fid / 3  # one distribution, so the truth is 0


def test_a_later_metric_runs_no_network(monkeypatch):
    fidfleet.score(pictures(30), reference=REFERENCE)
    monkeypatch.setattr("fidfleet_workers.shard.runner.ShardRunner", None)
    later = fidfleet.score(
        pictures(30), reference=REFERENCE, metrics=f"kid,fid-inf,copies,{OVERLAP}"
    )
    assert (later.shards.computed, len(later.metrics)) == (0, 9)


@pytest.mark.parametrize(
    ("metrics", "count", "reference", "said"),
    [
        ("kid", 30, "stats.npz", "only statistics"),
        ("copies", 30, "stats.npz", "only statistics"),
        ("is", 30, REFERENCE, "Inception"),
        ("sfid", 30, REFERENCE, "Inception"),
        ("recall", 5, REFERENCE, "at least 6"),
    ],
)
def test_an_impossible_metric_is_refused_before_any_work(tmp_path, metrics, count, reference, said):
    np.savez("stats.npz", mu=np.zeros(64), sigma=np.eye(64))
    with pytest.raises(BadInput, match=said):
        fidfleet.score(pictures(count), reference=reference, protocol="tiny", metrics=metrics)
    assert not list(tmp_path.rglob("partial*"))


def test_planted_copies_are_found_and_an_honest_set_is_not_flagged(cifar, monkeypatch):
    def load(folder):
        return np.stack(
            [np.asarray(Image.open(path).convert("RGB")) for path in sorted(folder.rglob("*.jpg"))]
        )

    def resaved(pixels):
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=50)
        return np.asarray(Image.open(buffer))

    monkeypatch.setattr(neighbours, "BLOCK", 300)
    train, test = load(cifar("train", 100)), load(cifar("test", 100))
    honest = fidfleet.score(test, reference=train, metrics="copies").metrics["copies"]
    assert (honest.value, honest.details["searched"]) == (0, 1000)
    planted = [*train[::50], *map(resaved, train[1::50]), *train[2::50, :, ::-1], *test[:140]]
    assert values(fidfleet.score(planted, reference=train, metrics="copies"))["copies"] == 60 / 200


def test_a_set_whose_images_all_look_alike_is_not_flagged():
    digits = (load_digits().images * 15).astype(np.uint8)
    assert (
        values(fidfleet.score(digits[::2], reference=digits[1::2], metrics="copies"))["copies"]
        < 0.005
    )
