"""The fast convolution is the direct one, on any processor that the tests run on."""

import pytest
import torch
from torch.nn import functional

from fidfleet_workers.networks import winograd


@pytest.mark.parametrize("size", [(17, 17), (35, 35), (9, 14)])
@pytest.mark.parametrize("padded", [True, False])
@pytest.mark.parametrize("kernel", [(3, 3), (5, 5), (1, 7), (7, 1), (1, 3)])
def test_it_matches_a_float64_convolution(kernel, padded, size, monkeypatch):
    monkeypatch.setattr(winograd, "_VALUES_AT_ONCE", 30_000)  # several steps, the last a short one
    random = torch.Generator().manual_seed(0)
    shapes = (3, 16, *size), (24, 16, *kernel), (24,)
    x, weight, bias = (torch.randn(shape, generator=random) for shape in shapes)
    padding = [side // 2 * padded for side in kernel]
    expected = functional.conv2d(x.double(), weight.double(), bias.double(), 1, padding).relu()
    found = winograd.WinogradConvolution(weight, bias, padding, size)(x)
    assert found.shape == expected.shape
    assert (found - expected).norm() < 1e-5 * expected.norm()
