"""A small network, and checks of what `load_weights` makes of its checkpoints."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

import fidfleet
from fidfleet_workers.checkpoints import WeightsRefused


def net(seed, norm=True, frozen=()):
    """Every tensor differs from seed to seed, the batch norm's statistics included."""
    torch.manual_seed(seed)
    middle = nn.BatchNorm1d(8) if norm else nn.Linear(8, 8)
    model = nn.Sequential(OrderedDict(fc=nn.Linear(4, 8), mid=middle, out=nn.Linear(8, 12)))
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    for name in frozen:
        model.get_submodule(name).requires_grad_(False)
    return model


def parameters(model):
    return {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def dotless(state):
    return {name.replace(".", ""): tensor for name, tensor in state.items()}


def saved(content, path="g.pt"):
    torch.save(content, path)
    return path


def assert_loads(path, expected, key=None, model=None):
    loaded = fidfleet.load_weights(net(99) if model is None else model, path, key)
    torch.testing.assert_close(dict(loaded.state_dict()), dict(expected), rtol=0, atol=0)


def refusal(path, key=None, model=None):
    with pytest.raises(WeightsRefused) as caught:
        fidfleet.load_weights(net(99) if model is None else model, path, key)
    return str(caught.value)
