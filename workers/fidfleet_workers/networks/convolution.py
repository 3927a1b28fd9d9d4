"""A convolution followed by ReLU, which is fused into it on a CPU."""

from dataclasses import dataclass, field

import torch
from torch.nn import functional

from fidfleet_workers.networks.winograd import WinogradConvolution


@dataclass
class Convolution:
    """A 2D convolution of channels-last tensors, followed by ReLU if and only if it has a bias.

    On a CPU, its first call prepares it for inputs of that height and width.
    """

    weight: torch.Tensor
    bias: torch.Tensor | None
    stride: list[int]
    padding: list[int]
    _winograd: WinogradConvolution | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.weight = self.weight.contiguous(memory_format=torch.channels_last)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if self._winograd:
            return self._winograd(x)
        if x.is_cpu and self.bias is not None and self._gains_from_winograd(x):
            self._winograd = WinogradConvolution(self.weight, self.bias, self.padding, x.shape[2:])
            self.weight = torch.empty(0)  # it has its own copy
            return self._winograd(x)
        if x.is_cpu and _has_onednn():
            return self._on_onednn(x)
        result = functional.conv2d(x, self.weight, self.bias, self.stride, self.padding)
        return result if self.bias is None else result.relu_()

    def _gains_from_winograd(self, x: torch.Tensor) -> bool:
        """With few channels its transforms cost too much, and with few pixels its larger weights.

        It has been timed only with AVX2, and so is used nowhere else.
        """
        _, channels, height, width = self.weight.shape
        is_large = height * width > 1 and channels >= 48 and x.shape[2] > 8
        return is_large and self.stride == [1, 1] and _capability() == "AVX2"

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
    return available and _capability().startswith("AVX")


def _capability() -> str:
    return torch.backends.cpu.get_cpu_capability()
