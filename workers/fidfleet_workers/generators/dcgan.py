"""The DCGAN generator of the "Evaluating GANs" course."""

from itertools import pairwise
from pathlib import Path

import torch
from torch import nn

from fidfleet_workers.checkpoints.weights import fill_model, find_state
from fidfleet_workers.devices import full_precision
from fidfleet_workers.generators.batch import Batch, Sampler

_CONVOLUTIONS = [f"gen.{block}.0.weight" for block in range(5)]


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
    state = find_state(checkpoint, _CONVOLUTIONS, key)
    latent, (hidden, channels) = len(state[_CONVOLUTIONS[0]]), state[_CONVOLUTIONS[-1]].shape[:2]
    model = fill_model(DCGAN(latent, hidden, channels), state, checkpoint).to(device)

    def sample(batch: Batch) -> torch.Tensor:
        with full_precision(device):  # so that every device draws the same pixels
            images: torch.Tensor = model(batch.noise(latent))
        return images

    return sample
