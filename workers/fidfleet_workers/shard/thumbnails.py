"""The small copies of a set's images that reports and copy detection use."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from fidfleet_workers.runtime.devices import by_channel_if_large, to_cpu_if_mps

SIZE = 32


def thumbnails(runs: Sequence[torch.Tensor]) -> torch.Tensor:
    """Shrink batches of (N, 3, H, W) uint8 images into one (total, 32, 32, 3) uint8 tensor."""

    def shrink(images: torch.Tensor) -> torch.Tensor:
        return functional.adaptive_avg_pool2d(images.float(), SIZE)

    small = [by_channel_if_large(shrink, to_cpu_if_mps(run)) for run in runs]
    return torch.cat(small).round_().to(torch.uint8).permute(0, 2, 3, 1)
