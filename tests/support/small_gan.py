"""A generator with batch norm and dropout, as a model in memory and as a checkpoint's loader."""

import numpy as np
import torch
from torch import nn

import fidfleet
from making import pictures

REFERENCE = pictures(30, seed=1)


def model(seed=0):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        layers = nn.Linear(16, 192), nn.BatchNorm1d(192), nn.Dropout(0.3), nn.Tanh()
        network = nn.Sequential(*layers, nn.Unflatten(1, (3, 8, 8)))
        nn.init.normal_(network[0].weight, std=0.4)
    return network


def load(checkpoint, device, global_noise=False):
    network = model(seed=99).eval()
    fidfleet.load_weights(network, checkpoint)
    return lambda batch: network(torch.randn(len(batch), 16) if global_noise else batch.noise(16))


def chw(images):
    return torch.from_numpy(np.array(images)).permute(0, 3, 1, 2)


def quantised(floats):
    """(N, 3, H, W) values from -1 to 1 as (N, H, W, 3) pixels, by the documented rule."""
    return (floats * 127.5 + 128).clamp(0, 255).byte().permute(0, 2, 3, 1).numpy()
