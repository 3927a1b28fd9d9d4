"""The DCGAN generator of the "Evaluating GANs" course."""

import re
from itertools import pairwise
from pathlib import Path

import torch
from torch import nn

from fidfleet_workers.checkpoints.contents import Contents, read_contents
from fidfleet_workers.checkpoints.errors import WeightsRefused
from fidfleet_workers.checkpoints.weights import choose_weights, load_into_model
from fidfleet_workers.generators.batch import Batch, Sampler
from fidfleet_workers.runtime.torch_settings import full_precision

# Names of the first convolution's weight: a state-dict key, with or without dots, or list index 0.
_FIRST_WEIGHT = re.compile(r"(^|\.)(gen\.0\.0\.weight|0)$|gen00weight$")
_MAX_SIZES = 16


class DCGAN(nn.Module):
    """A generator that maps (N, latent) noise to (N, channels, 64, 64) images in -1..1.

    `hidden` is the width of the last hidden layer. The earlier ones are 8, 4 and 2 times as wide.
    """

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
        """Generate one image for each row of `noise`."""
        images: torch.Tensor = self.gen(noise[:, :, None, None])
        return images


def load(checkpoint: Path, device: torch.device, key: str | None = None) -> Sampler:
    """Load a DCGAN, with sizes inferred from its checkpoint, and return its sampling function.

    `key` selects one set of weights in a checkpoint that holds several, such as raw and EMA.
    """
    contents = read_contents(checkpoint)
    weights = choose_weights(contents, _possible_models(contents), key)
    shapes = weights.layout.shapes
    (latent, *_), (hidden, channels, *_) = (shapes[f"gen.{n}.0.weight"] or () for n in (0, 4))
    model = load_into_model(DCGAN(latent, hidden, channels), contents, weights).to(device)

    def sample(batch: Batch) -> torch.Tensor:
        """Generate a batch without TF32, so that every device gives the same pixels."""
        with full_precision(device):
            images: torch.Tensor = model(batch.noise(latent))
        return images

    return sample


def _possible_models(contents: Contents) -> list[DCGAN]:
    """Build a model of each size that the checkpoint's shapes suggest, on the meta device."""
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
    sizes_to_try = [size for size in plausible if min(size) > 0][:_MAX_SIZES] or [(64, 8)]
    with torch.device("meta"):
        return [DCGAN(*size, channels) for size in sizes_to_try for channels in (3, 1)]
