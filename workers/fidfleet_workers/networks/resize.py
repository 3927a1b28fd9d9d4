"""Each protocol's resize, in torch, so that it runs on the device."""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
import torch
from torch.nn.functional import interpolate

from fidfleet_workers.networks.protocols import Resize
from fidfleet_workers.runtime.devices import shrink_in_pieces, to_cpu_if_mps, to_device

_PILLOW_BITS = 22  # Pillow's filters for 8-bit images are fixed-point numbers


def resize(images: torch.Tensor, method: Resize, size: int) -> torch.Tensor:
    """Resize (N, 3, H, W) uint8 images to (N, 3, size, size) float32, still in 0..255."""
    runs_on_any_device = method in ("tensorflow", "bilinear")
    source = images if runs_on_any_device else to_cpu_if_mps(images)
    return shrink_in_pieces(partial(_METHODS[method], size=size), source).to(images.device)


def _torch(images: torch.Tensor, size: int, mode: str, antialias: bool) -> torch.Tensor:
    return interpolate(images.float(), (size, size), mode=mode, antialias=antialias)


def _pillow_float(images: torch.Tensor, size: int) -> torch.Tensor:
    """Match Pillow's bicubic resize of floats, which is torch's bicubic with antialiasing."""
    return _torch(images, size, "bicubic", antialias=True).clamp_(0, 255)


def _tensorflow(images: torch.Tensor, size: int) -> torch.Tensor:
    """Match TensorFlow 1's bilinear resize."""
    for axis in (2, 3):
        before, after, weight = _tensorflow_taps(images.shape[axis], size, images.device)
        first, second = (images.index_select(axis, taps).float() for taps in (before, after))
        images = first.lerp_(second, weight.unsqueeze(1) if axis == 2 else weight)
    return images


@lru_cache(256)
def _tensorflow_taps(source: int, size: int, device: torch.device) -> tuple[torch.Tensor, ...]:
    """Return the two source indices of each output position, and the weight of the second.

    TensorFlow 1 applies no half-pixel offset, and computes the position in float32.
    """
    position = torch.arange(size, dtype=torch.float32, device=device) * (source / size)
    before = position.long()
    return before, (before + 1).clamp(max=source - 1), position - before


def _pillow_8_bit(images: torch.Tensor, size: int) -> torch.Tensor:
    """Match Pillow's bicubic resize of 8-bit images.

    Pillow rounds to 8 bits after each pass, and float64 reproduces its integer sums exactly. The
    width is always resized first, although recent versions of Pillow swap the order for very tall
    images.
    """
    for _ in range(2):
        weights = _pillow_weights(images.shape[3], size, images.device)
        images = (images.double() @ weights).add_(0.5).floor_().clamp_(0, 255).transpose(2, 3)
    return images.float()


@lru_cache(32)
def _pillow_weights(source: int, size: int, device: torch.device) -> torch.Tensor:
    """Build the (source, size) matrix of Pillow's bicubic filter, rounded to fixed point.

    The kernel is the cubic with a = -0.5, widened by the scale factor when downsampling.
    """
    centres = (np.arange(size) + 0.5) * (source / size)
    x = np.abs(np.arange(source)[:, None] + 0.5 - centres) / max(source / size, 1)
    weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (((x - 5) * x + 8) * x - 4))
    weights[x >= 2] = 0
    fixed = weights / weights.sum(axis=0) * 2**_PILLOW_BITS
    rounded = np.trunc(fixed + np.copysign(0.5, fixed)) / 2**_PILLOW_BITS
    return to_device(torch.from_numpy(rounded), device)


_METHODS: dict[Resize, Callable[..., torch.Tensor]] = {
    "tensorflow": _tensorflow,
    "bilinear": partial(_torch, mode="bilinear", antialias=False),
    "antialiased": partial(_torch, mode="bilinear", antialias=True),
    "pillow-float": _pillow_float,
    "pillow-8-bit": _pillow_8_bit,
}
