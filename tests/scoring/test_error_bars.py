"""FID's error bar, against brute force and against the spread of many draws."""

import numpy as np
import pytest

import fidfleet
from making import pictures
from oracles import fid_of_features, tiny_features

REFERENCE = pictures(150, seed=1)


def inputs(a, b, classes=None):
    sets = fidfleet.InMemoryFeatures(a, classes=classes), fidfleet.InMemoryFeatures(b)
    return fidfleet.MetricInputs(*sets)


def left_out(a, b):
    return np.array([fid_of_features(np.delete(a, i, axis=0), b) for i in range(len(a))])


@pytest.mark.parametrize(("count", "reference_count"), [(9, 40), (40, 9), (40, 50), (13, 13)])
def test_influence_is_what_leaving_a_sample_out_does_even_when_singular(count, reference_count):
    random = np.random.RandomState(0)
    a, b = (random.randn(n, 12).astype(np.float32) for n in (count, reference_count))
    a = 2 * a + 1
    expected = -(count - 1) * left_out(a, b)
    found = fidfleet.find_metric("fid").influence(inputs(a, b))
    assert found - found.mean() == pytest.approx(
        expected - expected.mean(), abs=expected.std() / 50
    )


def test_with_fewer_samples_than_features_the_error_bar_is_the_jackknifes():
    samples = pictures(60) // 2
    x, y = tiny_features(samples), tiny_features(REFERENCE)
    found = fidfleet.score(samples, reference=REFERENCE, shard_size=25).metrics["fid"]
    assert found.stderr == pytest.approx(np.sqrt(59 * left_out(x, y).var()), rel=1e-2)
    assert found.interval == pytest.approx(found.value + np.array([-1.96, 1.96]) * found.stderr)
    terms = found.details["mean_term"], found.details["covariance_term"]
    assert terms[0] == pytest.approx(np.sum((x.mean(0) - y.mean(0)) ** 2), rel=1e-5)
    assert sum(terms) == pytest.approx(found.value)


@pytest.mark.parametrize(("shift", "classes"), [(0, None), (0.5, None), (0.5, 4)])
def test_the_error_bar_is_the_spread_of_many_draws(shift, classes):
    """Without a shift, a plain jackknife is 1.4 times too wide. So is ignoring the classes."""
    random = np.random.RandomState(0)
    centres = random.randn(4, 16) * (1.5 if classes else 0)

    def draw(count):
        return random.randn(count, 16) + centres[np.arange(count) % 4]

    reference, metric = draw(20_000), fidfleet.find_metric("fid")
    shared = fidfleet.InMemoryFeatures(reference)
    sets = (fidfleet.InMemoryFeatures(draw(200) + shift, classes=classes) for _ in range(150))
    scores = [metric.evaluate(fidfleet.MetricInputs(each, shared)) for each in sets]
    spread = np.std([each.value for each in scores], ddof=1)
    assert 0.85 < np.mean([each.stderr for each in scores]) / spread < 1.25


def test_balanced_labels_narrow_a_generators_error_bar(tmp_path):
    (tmp_path / "by_class.py").write_text(
        "def load(checkpoint, device):\n"
        "    return lambda b: (b.noise(3, 8, 8) / 9 + b.labels[:, None, None, None]).tanh()\n"
    )
    request = dict(generator="by_class:load", classes=2, n=200, value_range=(-1, 1))
    balanced, random = (
        fidfleet.score(**request, labels=how, reference=REFERENCE) for how in ("balanced", "random")
    )
    assert balanced.metrics["fid"].stderr < random.metrics["fid"].stderr / 3


@pytest.mark.parametrize("rows", [np.ones((2, 4)), np.ones((50, 4)), np.eye(4)[:2], np.eye(4)[:3]])
def test_degenerate_samples_get_a_finite_error_bar(rows):
    reference = np.random.RandomState(0).randn(30, 4)
    found = fidfleet.find_metric("fid").evaluate(inputs(rows, reference))
    assert found.value == pytest.approx(fid_of_features(rows, reference))
    assert 0 <= found.stderr < found.value
