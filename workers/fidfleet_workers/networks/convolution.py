"""A convolution followed by ReLU, which is fused into it on a CPU."""

from dataclasses import dataclass

import torch
from torch.nn import functional


@dataclass
class Convolution:
    """A 2D convolution of channels-last tensors, followed by ReLU if and only if it has a bias."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    stride: list[int]
    padding: list[int]

    def __post_init__(self) -> None:
        self.weight = self.weight.contiguous(memory_format=torch.channels_last)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if x.is_cpu and _has_onednn():
            return self._on_onednn(x)
        result = functional.conv2d(x, self.weight, self.bias, self.stride, self.padding)
        return result if self.bias is None else result.relu_()

    def _on_onednn(self, x: torch.Tensor) -> torch.Tensor:
        """Run the fused oneDNN operators that torch.compile emits, without needing a compiler."""
        geometry = self.padding, self.stride, [1, 1], 1
        if not self.weight.is_mkldnn:
            reorder = torch.ops.mkldnn._reorder_convolution_weight
            self.weight = reorder(self.weight, *geometry, list(x.shape))
        activation = "none" if self.bias is None else "relu"
        result: torch.Tensor = torch.ops.mkldnn._convolution_pointwise(
            x, self.weight, self.bias, *geometry, activation, [], ""
        )
        return result


def _has_onednn() -> bool:
    available: bool = torch.backends.mkldnn.is_available()
    return available and torch.backends.cpu.get_cpu_capability().startswith("AVX")
