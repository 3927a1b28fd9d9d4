"""The batch on which a network's TF32 is compared with its float32, before TF32 is used."""

from collections.abc import Mapping

import numpy as np
import torch
from torch.nn import functional

MAX_ERROR = 1e-2
"""The largest relative error of the probe's features. docs/protocols.md gives its basis."""

_COUNT, _SIDE = 8, 256


def images(count: int = _COUNT, side: int = _SIDE, seed: int = 0) -> torch.Tensor:
    """Make (count, 3, side, side) uint8 images of random shapes, with detail at every scale.

    As in photographs, the contrast falls with the scale. It falls faster in some than in others,
    so that they range from blurred to grainy.
    """
    random = np.random.RandomState(seed)
    decay = torch.from_numpy(random.uniform(0.3, 0.9, (count, 1, 1, 1))).float()
    total = torch.zeros(count, 3, side, side, dtype=torch.float32)
    for octave in range(1, side.bit_length()):
        shape = 2**octave, 2**octave
        noise = random.randn(count, 1, *shape) + random.randn(count, 3, *shape) / 2
        layer = functional.interpolate(torch.from_numpy(noise).float(), side, mode="bicubic")
        total += layer * decay ** (octave - 1)
    return (128 + 50 * total / total.std((1, 2, 3), keepdim=True)).clamp(0, 255).to(torch.uint8)


def error(rounded: Mapping[str, torch.Tensor], exact: Mapping[str, torch.Tensor]) -> float:
    """Return the largest relative error among a network's outputs. It is NaN if any of them is."""
    norm = torch.linalg.vector_norm
    return torch.stack([norm(rounded[k] - exact[k]) / norm(exact[k]) for k in exact]).max().item()
