"""The split convolution against float64. Without a GPU, Triton's interpreter runs the kernel."""

import pytest
import torch
from torch.nn import functional

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def split():
    pytest.importorskip("triton")
    from fidfleet_workers.networks.tensor_cores import SplitConvolution

    return SplitConvolution


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)


@pytest.mark.parametrize(
    ("shape", "stride", "padding"),
    [
        ((32, 3, 3, 3), 2, [0, 0]),
        ((32, 32, 3, 3), 1, [0, 0]),
        ((80, 64, 1, 1), 1, [0, 0]),
        ((48, 192, 1, 1), 1, [0, 0]),
        ((64, 48, 5, 5), 1, [2, 2]),
        ((96, 96, 3, 3), 2, [0, 0]),
        ((128, 128, 1, 7), 1, [0, 3]),
        ((160, 160, 7, 1), 1, [3, 0]),
        ((192, 80, 3, 3), 1, [0, 0]),
        ((384, 448, 3, 3), 1, [1, 1]),
    ],
    ids=str,
)
def test_each_kind_of_layer_is_as_accurate_as_float32(split, shape, stride, padding):
    x, bias = drawn(2, shape[1], 7, 10).relu(), drawn(shape[0])
    weight = drawn(*shape) * torch.logspace(-8, 2, shape[0], device=DEVICE)[:, None, None, None]
    linear = functional.conv2d(x.double(), weight.double(), None, stride, padding)
    error = split(weight, None, stride, padding)(x) - linear
    assert (error.square().sum((0, 2, 3)) / linear.square().sum((0, 2, 3))).sqrt().max() < 2e-6
    if shape[0] < 100:
        expected = (linear + bias[:, None, None]).relu()
        assert (split(weight, bias, stride, padding)(x) - expected).norm() < 1e-6 * expected.norm()


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
def test_an_image_does_not_depend_on_its_batch(split):
    layer, x = split(drawn(64, 32, 3, 3), drawn(64), 1, [1, 1]), drawn(3, 32, 9, 9)
    assert torch.equal(layer(x)[1:2], layer(x[1:2]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_input_past_the_range_of_float16_gives_no_number(split):
    layer, x = split(drawn(64, 32, 1, 1), drawn(64), 1, [0, 0]), drawn(1, 32, 1, 1)
    x[0, 5] = 1e5
    assert layer(x).isnan().all()
