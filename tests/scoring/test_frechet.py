import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fidfleet import BadInput, frechet_distance
from oracles import fid_of_features


def distance_of(a, b):
    return frechet_distance(a.mean(0), np.cov(a.T), b.mean(0), np.cov(b.T))


@pytest.mark.parametrize(("mean", "expected"), [((0, 0), 4), ((0, 2), 8)])
def test_two_dimensions_match_the_formula(mean, expected):
    found = frechet_distance([0, 0], np.eye(2), mean, [[2, -1], [-1, 2]])
    assert found == pytest.approx(expected - 2 * np.sqrt(3), rel=1e-12)


@given(st.floats(-100, 100), st.floats(0, 100), st.floats(-100, 100), st.floats(0, 100))
def test_one_dimension_matches_the_formula(mean1, deviation1, mean2, deviation2):
    found = frechet_distance(mean1, deviation1**2, mean2, deviation2**2)
    assert found == pytest.approx((mean1 - mean2) ** 2 + (deviation1 - deviation2) ** 2, abs=1e-9)


@given(st.integers(2, 60), st.integers(2, 60), st.integers(2, 30), st.integers(0, 999))
def test_singular_or_not_it_matches_an_svd_of_the_data(count1, count2, width, seed):
    random = np.random.RandomState(seed)
    a, b = (random.randn(n, width) @ random.randn(width, width) for n in (count1, count2))
    assert distance_of(a, b) == pytest.approx(fid_of_features(a, b), rel=1e-6)
    assert distance_of(b, a) == pytest.approx(distance_of(a, b), rel=1e-6)


@pytest.mark.parametrize("count", [20, 301, 2000])
def test_an_ill_conditioned_set_is_at_no_distance_from_itself(count):
    random = np.random.RandomState(0)
    rows = random.randn(count, 300) * np.logspace(1, -6, 300) @ random.randn(300, 300)
    assert 0 <= distance_of(rows, rows) < 1e-6


def test_constant_sets_differ_only_by_their_means():
    assert distance_of(np.zeros((5, 3)), np.ones((4, 3))) == 3


@pytest.mark.parametrize(
    "arguments",
    [
        (0, -1, 0, 1),
        (np.nan, 1, 0, 1),
        ([0, 0], np.eye(2), 0, 1),
        ([0, 0], np.eye(3), [0, 0], np.eye(2)),
        ([0, 0], [[1, 2], [2, 1]], [0, 0], np.eye(2)),
        ([0, 0], [[1, 0.5], [0, 1]], [0, 0], np.eye(2)),
    ],
)
def test_what_is_not_a_gaussian_is_refused(arguments):
    with pytest.raises(BadInput):
        frechet_distance(*arguments)


def test_tensors_will_do():
    mean = torch.ones(2, requires_grad=True)
    assert frechet_distance(mean, torch.eye(2), 0 * mean, torch.eye(2)) == pytest.approx(2)
