"""The DCGAN generator of the "Evaluating GANs" course."""

import re
from itertools import pairwise
from pathlib import Path

import torch
from torch import nn

from fidfleet_workers.checkpoints.contents import Contents, read_contents
from fidfleet_workers.checkpoints.errors import WeightsRefused
from fidfleet_workers.checkpoints.weights import choose_weights, fill_model
from fidfleet_workers.generators.batch import Batch, Sampler
from fidfleet_workers.runtime.torch_settings import full_precision

# The first convolution's weight: in a state dict, without its dots, or first in a list.
_FIRST_WEIGHT = re.compile(r"(^|\.)(gen\.0\.0\.weight|0)$|gen00weight$")
_MAX_SIZES = 16


class DCGAN(nn.Module):
    """Maps (N, latent) noise to (N, channels, 64, 64) images in -1..1."""

    def __init__(self, latent: int = 64, hidden: int = 64, channels: int = 3) -> None:
        super().__init__()
        widths = [latent, 8 * hidden, 4 * hidden, 2 * hidden, hidden]
        self.gen = nn.Sequential(
            *(
                nn.Sequential(nn.ConvTranspose2d(a, b, 3, stride=2), nn.BatchNorm2d(b), nn.ReLU())
                for a, b in pairwise(widths)
            ),
            nn.Sequential(nn.ConvTranspose2d(hidden, channels, 4, stride=2), nn.Tanh()),
        )

    def forward(self, noise: torch.Tensor) -> torch.Tensor:
        images: torch.Tensor = self.gen(noise[:, :, None, None])
        return images


def load(checkpoint: Path, device: torch.device, key: str | None = None) -> Sampler:
    contents = read_contents(checkpoint)
    weights = choose_weights(contents, _possible_models(contents), key)
    shapes = weights.layout.shapes
    (latent, *_), (hidden, channels, *_) = (shapes[f"gen.{n}.0.weight"] or () for n in (0, 4))
    model = fill_model(DCGAN(latent, hidden, channels), contents, weights).to(device)

    def sample(batch: Batch) -> torch.Tensor:
        with full_precision(device):  # so that every device draws the same pixels
            images: torch.Tensor = model(batch.noise(latent))
        return images

    return sample


def _possible_models(contents: Contents) -> list[DCGAN]:
    """A model of each size that the checkpoint suggests. They take no memory."""
    sizes = dict.fromkeys(
        (tensor.shape[0], tensor.shape[1] // 8)
        for name, tensor in contents.tensors.items()
        if _FIRST_WEIGHT.search(name) and tensor.shape[2:] == (3, 3)
    )
    # The convolutions have about 72 × latent × hidden + 378 × hidden² weights.
    plausible = [(n, h) for n, h in sizes if contents.could_hold(72 * n * h + 378 * h * h)]
    if sizes and not plausible:
        raise WeightsRefused(
            f"{contents.path.name} does not fit DCGAN: its shapes describe a far larger model than "
            f"its {contents.size:,} bytes can hold. Save the state_dict of a trained generator."
        )
    plausible = [size for size in plausible if min(size) > 0][:_MAX_SIZES] or [(64, 8)]
    with torch.device("meta"):
        return [
            DCGAN(latent, hidden, channels) for latent, hidden in plausible for channels in (3, 1)
        ]
