"""MIND, against its definition and against a closed form."""

import numpy as np
import pytest
import torch

import fidfleet
from making import pictures
from oracles import tiny_features


def mind(samples, reference):
    sets = map(fidfleet.InMemoryFeatures, (samples, reference))
    return fidfleet.find_metric("mind").evaluate(fidfleet.MetricInputs(*sets))


def by_definition(a, b):
    """In float64 and one direction at a time, with the random numbers that torch-fidelity draws."""
    random, count = torch.Generator().manual_seed(2020), min(len(a), len(b))
    a, b = (
        rows[torch.randperm(len(rows), generator=random)[:count]] if len(rows) > count else rows
        for rows in (a, b)
    )
    directions = torch.randn(1000, a.shape[1], generator=random).double().numpy()
    gaps = [(np.sort(a @ u) - np.sort(b @ u)) / np.linalg.norm(u) for u in directions]
    return 3 * a.shape[1] * np.mean(np.square(gaps))


def test_unit_gaussians_shifted_by_m_give_3dm_squared():
    a, b = np.random.RandomState(0).randn(2, 5000, 64)
    assert mind(a + 0.5, b).value == pytest.approx(3 * 64 * 0.5**2, rel=0.1)
    assert mind(a, a[::-1]).value == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("counts", [(1200, 1200), (2500, 1100), (300, 2100)])
def test_it_is_its_definition_and_says_how_many_images_it_used(counts):
    a, b = (np.random.RandomState(n + i).rand(n, 16) * (1 + i) for i, n in enumerate(counts))
    found = mind(a, b)
    assert found.value == pytest.approx(by_definition(a, b), rel=1e-5)
    assert found.details == {"images_of_each_set": min(counts)}


def test_it_comes_from_the_stored_features_of_a_score(real, shown):
    np.save("fake.npy", pictures(21))
    line = f"score fake.npy --reference {real} --shard-size 8"
    shown(line)
    result = shown(f"{line} --metrics mind")
    expected = by_definition(tiny_features(pictures(21)), tiny_features(pictures(30, seed=1)))
    assert result["metrics"]["mind"]["value"] == pytest.approx(expected, rel=1e-4)
    assert result["shards"]["computed"] == 0


def test_a_callers_default_dtype_does_not_change_it():
    a, b = np.random.RandomState(0).randn(2, 50, 8)
    expected = by_definition(a, b)
    torch.set_default_dtype(torch.float64)
    try:
        assert mind(a, b).value == pytest.approx(expected, rel=1e-5)
    finally:
        torch.set_default_dtype(torch.float32)
