"""Finds the samples that are near-copies of reference images, or of each other.

It compares small grey pictures and not features. Features describe what an image shows, which
an honest sample shares with the reference too, and the answer is the same for every protocol.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from fidfleet.metrics.neighbours import BLOCK, nearest_among, nearest_within
from fidfleet_workers.runtime.devices import limit_torch_threads, open_device

_SIDE = 16
_LUMINANCE = (0.299, 0.587, 0.114)
# A copy is close in itself (a correlation of 0.95), and also far closer than the next few
# reference images are. The second test spares sets whose images all look alike.
_CLOSE, _CROWD, _CLOSER_THAN_CROWD = 0.1, 5, 0.1


@dataclass(frozen=True, eq=False)
class Copies:
    copied: np.ndarray  # (N,) bool: a near-copy of a reference image, mirrored or not
    original: np.ndarray  # (N,) the index of the nearest reference image
    duplicated: np.ndarray  # (N,) bool: a near-copy of another sample


def find_copies(samples: np.ndarray, reference: np.ndarray, device: str | None) -> Copies:
    """Both are (N, H, W, 3) uint8 thumbnails."""
    chosen = open_device(device)
    with limit_torch_threads():
        fake, real = _signatures(samples, chosen), _signatures(reference, chosen)
        crowd = min(_CROWD, len(real))
        direct, original = nearest_among(fake.flatten(1), real.flatten(1), crowd)
        mirrored, mirror_original = nearest_among(fake.flip(2).flatten(1), real.flatten(1), crowd)
        limit = (direct[:, -1] * _CLOSER_THAN_CROWD).clamp(max=_CLOSE)
        copied = torch.minimum(direct[:, 0], mirrored[:, 0]) <= limit
        original = torch.where(mirrored[:, 0] < direct[:, 0], mirror_original, original)
        duplicated = nearest_within(fake.flatten(1), 1)[:, 0] <= limit
    return Copies(*(each.cpu().numpy() for each in (copied, original, duplicated)))


def _signatures(thumbnails: np.ndarray, device: torch.device) -> torch.Tensor:
    """(N, 16, 16) detail of unit length, so that brightness and contrast do not matter."""
    parts = []
    for pixels in torch.from_numpy(thumbnails).split(BLOCK):
        grey = (pixels.to(device) * torch.tensor(_LUMINANCE, device=device)).sum(dim=3)
        small = functional.adaptive_avg_pool2d(grey[:, None], _SIDE)
        detail = (small - functional.avg_pool2d(small, 7, 1, 3, count_include_pad=False))[:, 0]
        parts.append(functional.normalize(detail.flatten(1), eps=1.0).view_as(detail))
    return torch.cat(parts)
