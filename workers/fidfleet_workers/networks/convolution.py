"""A convolution with its batch norm and ReLU folded in, in the fastest way for each device."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch.nn import functional

from fidfleet_storage.errors import describe
from fidfleet_workers.checkpoints import State
from fidfleet_workers.devices import is_out_of_memory

log = logging.getLogger(__name__)

Layer = Callable[[torch.Tensor], torch.Tensor]

_BATCH_NORM_EPSILON = 1e-3
_HOPPER = 9, 0


def fold(state: State, name: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The weight and bias of `name.conv` followed by `name.bn`, in float64."""
    gain, shift, mean, variance = (
        state[f"{name}.bn.{part}"].double()
        for part in ("weight", "bias", "running_mean", "running_var")
    )
    scale = gain / (variance + _BATCH_NORM_EPSILON).sqrt()
    return state[f"{name}.conv.weight"] * scale[:, None, None, None], shift - mean * scale


def convolution(
    weight: torch.Tensor, bias: torch.Tensor | None, stride: int, padding: list[int]
) -> Layer:
    """For channels-last tensors. With a bias it applies ReLU; without one it is linear."""
    weight = weight.contiguous(memory_format=torch.channels_last)
    if weight.is_cpu and _has_onednn():
        return _OneDnnConvolution(weight, bias, stride, padding)
    if weight.is_cuda and weight.dtype == torch.float32 and _has_split_kernel(weight.device):
        from fidfleet_workers.networks.tensor_cores import SplitConvolution

        return SplitConvolution(weight, bias, stride, padding)
    if bias is None:
        return lambda x: functional.conv2d(x, weight, None, stride, padding)
    if weight.dtype == torch.float16 and torch.version.cuda:
        return lambda x: torch.cudnn_convolution_relu(
            x, weight, bias, [stride, stride], padding, [1, 1], 1
        )
    return lambda x: functional.conv2d(x, weight, bias, stride, padding).relu_()


@dataclass
class _OneDnnConvolution:
    """The operators that torch.compile emits, without its need for a compiler."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    stride: int
    padding: list[int]

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        geometry = self.padding, [self.stride, self.stride], [1, 1], 1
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


@cache
def _has_split_kernel(device: torch.device) -> bool:
    """Only on the kind of GPU where its accuracy and speed have been measured."""
    if not torch.version.cuda or torch.cuda.get_device_capability(device) != _HOPPER:
        return False
    try:
        from fidfleet_workers.networks.tensor_cores import SplitConvolution

        ones = torch.ones(32, 3, 3, 3, dtype=torch.float32, device=device)
        if (SplitConvolution(ones, None, 1, [0, 0])(ones) != 27).any():
            raise ArithmeticError("it adds wrongly")
    except Exception as error:
        if is_out_of_memory(error):
            raise
        log.warning(
            "Using cuDNN, which gives the same score more slowly, because Triton does not work "
            "here (%s). It needs a C compiler, Python's headers and a writable TRITON_CACHE_DIR.",
            describe(error)[:200],
        )
        return False
    return True
