"""Inception v3 for inference, built from weights that have torchvision's names."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional

from fidfleet_storage.errors import BadInput
from fidfleet_workers.checkpoints import read_checkpoint
from fidfleet_workers.networks.convolution import Convolution
from fidfleet_workers.networks.extractor import Network, State
from fidfleet_workers.runtime.torch_settings import full_precision

Layer = Callable[[torch.Tensor], torch.Tensor]

_BATCH_NORM_EPSILON = 1e-3
_MAX_POOL: Layer = partial(functional.max_pool2d, kernel_size=3, stride=2)
_SPATIAL_CHANNELS = 7  # sFID reads these from Mixed_6d.branch1x1, which comes first in its block


def load_torchvision(weights: Path, device: torch.device, dtype: torch.dtype) -> Network:
    """Load torchvision's Inception v3, which has 1000 classes."""
    return _load(weights, device, dtype, is_2015=False)


def load_2015(weights: Path, device: torch.device, dtype: torch.dtype) -> Network:
    """Load the 2015 TensorFlow Inception v3 that standard FID uses, which has 1008 classes."""
    return _load(weights, device, dtype, is_2015=True)


def classifier(weights: Path) -> torch.Tensor:
    """Read the (classes, 2048) weight matrix of the final linear layer, without its bias."""
    return _read_state(weights)["fc.weight"]


def _read_state(weights: Path) -> State:
    state = read_checkpoint(weights)
    needed = {"fc.weight", "Mixed_7c.branch1x1.conv.weight"}
    if not isinstance(state, dict) or not needed <= state.keys():
        raise BadInput("The file given with --weights is not Inception v3's. Check the path.")
    return state


def _load(weights: Path, device: torch.device, dtype: torch.dtype, is_2015: bool) -> Network:
    state = _read_state(weights)
    classes, expected = len(state["fc.weight"]), 1008 if is_2015 else 1000
    if classes != expected:
        raise BadInput(
            f"The file given with --weights has {classes} classes, and this protocol's network "
            f"has {expected}. Use --protocol torchvision for torchvision's weights (1000), "
            "and --protocol tensorflow for those of 2015 (1008)."
        )
    layers = _Layers(state, device, dtype, is_2015)
    early, late = _sequential(*layers.up_to_6d()), _sequential(*layers.after_6d())

    def forward(images: torch.Tensor) -> dict[str, torch.Tensor]:
        middle = early(images)
        return {
            "features": late(middle).mean((2, 3), dtype=torch.float32),
            "spatial": middle[:, :_SPATIAL_CHANNELS].permute(0, 2, 3, 1).flatten(1).float(),
        }

    return forward


@dataclass(frozen=True)
class _Layers:
    """Builds the layers of Inception v3 from a state dict."""

    state: State
    device: torch.device
    dtype: torch.dtype
    is_2015: bool  # the 2015 graph, whose pooling layers differ from torchvision's

    def up_to_6d(self) -> list[Layer]:
        """Build the layers up to and including Mixed_6d, whose output sFID uses."""
        return [
            # These two are 4% of the arithmetic, and would cause most of TF32's error.
            _exact(self._conv("Conv2d_1a_3x3", stride=2)),
            _exact(self._conv("Conv2d_2a_3x3", padded=False)),
            self._conv("Conv2d_2b_3x3"),
            _MAX_POOL,
            self._conv("Conv2d_3b_1x1"),
            self._conv("Conv2d_4a_3x3", padded=False),
            _MAX_POOL,
            *(self._mixed(f"Mixed_5{x}", {"5x5": 2, "3x3dbl": 3}) for x in "bcd"),
            _concat(
                self._conv("Mixed_6a.branch3x3", stride=2),
                self._convs("Mixed_6a.branch3x3dbl", 3, last_stride=2),
                _MAX_POOL,
            ),
            *(self._mixed(f"Mixed_6{x}", {"7x7": 3, "7x7dbl": 5}) for x in "bcd"),
        ]

    def after_6d(self) -> list[Layer]:
        """Build the remaining layers, up to the final average pooling."""
        return [
            self._mixed("Mixed_6e", {"7x7": 3, "7x7dbl": 5}),
            _concat(
                self._convs("Mixed_7a.branch3x3", 2, last_stride=2),
                self._convs("Mixed_7a.branch7x7x3", 4, last_stride=2),
                _MAX_POOL,
            ),
            self._mixed_forked("Mixed_7b", max_pool=False),
            self._mixed_forked("Mixed_7c", max_pool=self.is_2015),
        ]

    def _mixed(self, block: str, branch_depths: dict[str, int]) -> Layer:
        """Build an Inception block, given the number of convolutions in each middle branch."""
        middle = (self._convs(f"{block}.branch{name}", n) for name, n in branch_depths.items())
        return _concat(self._conv(f"{block}.branch1x1"), *middle, self._average_branch(block))

    def _mixed_forked(self, block: str, max_pool: bool) -> Layer:
        """Build Mixed_7b or Mixed_7c, whose middle branches each end in two parallel layers."""

        def fork(branch: str, length: int) -> Layer:
            ends = (self._conv(f"{block}.{branch}_{length + 1}{end}") for end in "ab")
            return _sequential(self._convs(f"{block}.{branch}", length), _concat(*ends))

        if max_pool:
            pool = partial(functional.max_pool2d, kernel_size=3, stride=1, padding=1)
            pooled = _sequential(pool, self._conv(f"{block}.branch_pool"))
        else:
            pooled = self._average_branch(block)
        first = self._conv(f"{block}.branch1x1")
        return _concat(first, fork("branch3x3", 1), fork("branch3x3dbl", 2), pooled)

    def _average_branch(self, block: str) -> Layer:
        """Build a block's average-pooling branch, with the pooling moved after the convolution.

        The two commute because the convolution is 1×1, and there are far fewer channels to pool
        after it.
        """
        weight, bias = self._folded(f"{block}.branch_pool")
        linear, bias = Convolution(weight, None, [1, 1], [0, 0]), bias[:, None, None]
        pool = partial(functional.avg_pool2d, count_include_pad=not self.is_2015)
        return lambda x: pool(linear(x), 3, 1, 1).add_(bias).relu_()

    def _convs(self, name: str, length: int, last_stride: int = 1) -> Layer:
        """Chain the convolutions `name_1` to `name_<length>`."""
        strides = [1] * (length - 1) + [last_stride]
        return _sequential(*(self._conv(f"{name}_{i}", s) for i, s in enumerate(strides, 1)))

    def _conv(self, name: str, stride: int = 1, padded: bool = True) -> Layer:
        weight, bias = self._folded(name)
        padding = [side // 2 if padded and stride == 1 else 0 for side in weight.shape[2:]]
        return Convolution(weight, bias, [stride, stride], padding)

    def _folded(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Fold the batch norm `name.bn` into `name.conv` in float64. Return the weight and bias."""
        gain, shift, mean, variance = (
            self.state[f"{name}.bn.{part}"].double()
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        scale = gain / (variance + _BATCH_NORM_EPSILON).sqrt()
        weight = self.state[f"{name}.conv.weight"] * scale[:, None, None, None]
        bias = shift - mean * scale
        return weight.to(self.dtype).to(self.device), bias.to(self.dtype).to(self.device)


def _sequential(*layers: Layer) -> Layer:
    def forward(x: torch.Tensor) -> torch.Tensor:
        for layer in layers:
            x = layer(x)
        return x

    return forward


def _exact(layer: Layer) -> Layer:
    def forward(x: torch.Tensor) -> torch.Tensor:
        with full_precision(x.device):
            return layer(x)

    return forward


def _concat(*branches: Layer) -> Layer:
    """Apply each branch to the same input, and concatenate the outputs along the channels."""
    return lambda x: torch.cat([branch(x) for branch in branches], dim=1)
