import numpy as np
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st

from fidfleet import Batch
from fidfleet_storage.records.sets import Generator


def batch(indices, seed=0, labels=None):
    generator = Generator("g", seed, classes=10 if labels else None, labels=labels)
    return Batch(generator, indices, torch.device("cpu"), ["a", "b", "c"])


@given(st.integers(0, 2**64 - 1), st.integers(0, 10**7), st.integers(0, 19), st.integers(1, 9))
def test_a_sample_depends_on_the_seed_and_its_number_alone(seed, start, offset, size):
    many = batch(range(start, start + 20), seed, "random")
    one = batch(range(start + offset, start + offset + 1), seed, "random")
    for _ in range(2):
        assert torch.equal(many.noise(size, 3)[offset], one.noise(size, 3)[0])
    assert (many.seeds[offset], many.labels[offset], many.prompts[offset]) == (
        one.seeds[0],
        one.labels[0],
        one.prompts[0],
    )


def test_noise_is_standard_normal_and_no_two_draws_are_related():
    first = batch(range(2000))
    draws = [first.noise(50), first.noise(50), batch(range(2000), seed=2**32).noise(50)]
    draws.append(batch(range(1, 2001)).noise(50))
    assert scipy.stats.kstest(draws[0].flatten(), "norm").pvalue > 0.01
    correlations = np.corrcoef([draw.flatten() for draw in draws])
    assert np.abs(correlations - np.eye(4)).max() < 0.015


def test_a_million_seeds_are_distinct_in_32_bits():
    assert len({seed % 2**32 for seed in batch(range(1_000_000)).seeds}) == 1_000_000


def test_labels_are_balanced_by_default_and_uniform_when_random():
    assert batch(range(8, 13), labels="balanced").labels.tolist() == [8, 9, 0, 1, 2]
    random = batch(range(10_000), labels="random").labels
    assert scipy.stats.chisquare(torch.bincount(random, minlength=10)).pvalue > 0.01
    assert not torch.equal(random, torch.arange(10_000) % 10)
