"""The small copies of a set's images that reports and copy detection use."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from fidfleet_workers.runtime.devices import shrink_in_pieces, to_cpu_if_mps

SIZE = 32


def thumbnails(runs: Sequence[torch.Tensor]) -> torch.Tensor:
    """Shrink batches of (N, 3, H, W) uint8 images into one (total, 32, 32, 3) uint8 tensor."""
    small = [shrink_in_pieces(_shrink, to_cpu_if_mps(run)) for run in runs]
    return torch.cat(small).round_().to(torch.uint8).permute(0, 2, 3, 1)


def _shrink(images: torch.Tensor) -> torch.Tensor:
    if images.shape[2:] == (SIZE, SIZE):
        return images.float()
    rows, rest = divmod(images.shape[2], SIZE)
    if rest or not images.is_cpu:
        return functional.adaptive_avg_pool2d(images.float(), SIZE)
    # On a CPU, adding up whole rows first gives the same in a sixth of the time.
    bands = images.permute(0, 2, 3, 1).unflatten(1, (SIZE, rows)).sum(2, dtype=torch.int32)
    return functional.adaptive_avg_pool2d(bands.permute(0, 3, 1, 2).float(), SIZE) / rows
