"""Finds the samples that are near-copies of reference images, or of each other.

It compares small greyscale images instead of features. Features describe what an image shows, which
an original sample shares with the reference too. Comparing pixels also gives the same answer under
every protocol.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from fidfleet.metrics.neighbours import BLOCK, nearest_among, nearest_within
from fidfleet_workers.runtime.devices import limit_torch_threads, open_device

_SIDE = 16
_LUMINANCE = (0.299, 0.587, 0.114)
# A copy must be close to a reference image (a squared distance of 0.1 is a correlation of 0.95),
# and also far closer to it than to its fifth nearest one. The second test avoids false positives
# in sets whose images all look alike.
_MAX_DISTANCE, _NEIGHBOURS, _MAX_RATIO = 0.1, 5, 0.1


@dataclass(frozen=True, eq=False)
class Copies:
    """The outcome of a copy search, as arrays with one value for each sample.

    Attributes:
        copied: Whether it is a near-copy of a reference image, mirrored or not.
        original: The index of its nearest reference image.
        duplicated: Whether it is a near-copy of another sample.
    """

    copied: np.ndarray
    original: np.ndarray
    duplicated: np.ndarray


def find_copies(samples: np.ndarray, reference: np.ndarray, device: str | None) -> Copies:
    """Search for near-copies, given the (N, H, W, 3) uint8 thumbnails of both sets."""
    chosen = open_device(device)
    with limit_torch_threads():
        fake, real = _signatures(samples, chosen), _signatures(reference, chosen)
        k = min(_NEIGHBOURS, len(real))
        direct, original = nearest_among(fake.flatten(1), real.flatten(1), k)
        mirrored, mirror_original = nearest_among(fake.flip(2).flatten(1), real.flatten(1), k)
        limit = (direct[:, -1] * _MAX_RATIO).clamp(max=_MAX_DISTANCE)
        copied = torch.minimum(direct[:, 0], mirrored[:, 0]) <= limit
        original = torch.where(mirrored[:, 0] < direct[:, 0], mirror_original, original)
        duplicated = nearest_within(fake.flatten(1), 1)[:, 0] <= limit
    return Copies(*(each.cpu().numpy() for each in (copied, original, duplicated)))


def _signatures(thumbnails: np.ndarray, device: torch.device) -> torch.Tensor:
    """Return (N, 16, 16) high-pass images of unit norm, which ignore brightness and contrast."""
    parts = []
    for pixels in torch.from_numpy(thumbnails).split(BLOCK):
        grey = (pixels.to(device) * torch.tensor(_LUMINANCE, device=device)).sum(dim=3)
        small = functional.adaptive_avg_pool2d(grey[:, None], _SIDE)
        detail = (small - functional.avg_pool2d(small, 7, 1, 3, count_include_pad=False))[:, 0]
        parts.append(functional.normalize(detail.flatten(1), eps=1.0).view_as(detail))
    return torch.cat(parts)
