"""DINOv2 for inference, built from weights that have the Hugging Face names."""

import math
from pathlib import Path

import torch
from torch.nn import functional

from fidfleet_storage.errors import BadInput
from fidfleet_workers.checkpoints import read_checkpoint
from fidfleet_workers.networks.extractor import Network, State
from fidfleet_workers.runtime.torch_settings import full_precision

_HEAD_DIM = 64
_PATCH = 14
_GRID = 224 // _PATCH
_EPSILON = 1e-6


def load(weights: Path, device: torch.device, dtype: torch.dtype) -> Network:
    """Load DINOv2 small, base or large, whichever the `weights` file holds."""
    state = read_checkpoint(weights)
    if (
        not isinstance(state, dict)
        or "encoder.layer.0.mlp.fc1.weight" not in state
        or "embeddings.register_tokens" in state
    ):
        raise BadInput(
            "The file given with --weights is not DINOv2's. Give the model.safetensors of "
            "facebook/dinov2-small, -base or -large."
        )
    state["positions"] = _resize_position_embeddings(state["embeddings.position_embeddings"])
    return _Dinov2({name: tensor.to(device, dtype) for name, tensor in state.items()})


def _resize_position_embeddings(trained: torch.Tensor) -> torch.Tensor:
    """Interpolate the position embeddings from the training grid to that of a 224-pixel input."""
    side = math.isqrt(trained.shape[1] - 1)
    grid = trained[:, 1:].float().unflatten(1, (side, side)).permute(0, 3, 1, 2)
    grid = functional.interpolate(grid, (_GRID, _GRID), mode="bicubic")
    return torch.cat([trained[:, :1], grid.flatten(2).transpose(1, 2)], dim=1)


class _Dinov2:
    """A vision transformer whose features are its final class token, after layer norm."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._depth = sum(name.endswith(".norm1.weight") for name in state)

    def __call__(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        projection = self._parameters("embeddings.patch_embeddings.projection")
        with full_precision(images.device):  # rounding the pixels would cost more than it saves
            patches = functional.conv2d(images, *projection, stride=_PATCH)
        patches = patches.flatten(2).transpose(1, 2)
        token = self._state["embeddings.cls_token"].expand(len(images), -1, -1)
        x = torch.cat([token, patches], dim=1) + self._state["positions"]
        for index in range(self._depth):
            x = self._block(x, f"encoder.layer.{index}")
        return {"features": self._norm(x[:, 0], "layernorm").float()}

    def _block(self, x: torch.Tensor, name: str) -> torch.Tensor:
        normed = self._norm(x, f"{name}.norm1")
        query, key, value = (
            self._linear(normed, f"{name}.attention.attention.{part}")
            .unflatten(2, (-1, _HEAD_DIM))
            .transpose(1, 2)
            for part in ("query", "key", "value")
        )
        heads = functional.scaled_dot_product_attention(query, key, value)
        attended = self._linear(heads.transpose(1, 2).flatten(2), f"{name}.attention.output.dense")
        x = x + attended * self._state[f"{name}.layer_scale1.lambda1"]
        hidden = functional.gelu(self._linear(self._norm(x, f"{name}.norm2"), f"{name}.mlp.fc1"))
        mlp_output = self._linear(hidden, f"{name}.mlp.fc2")
        return x + mlp_output * self._state[f"{name}.layer_scale2.lambda1"]

    def _linear(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.linear(x, *self._parameters(name))

    def _norm(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.layer_norm(x, x.shape[-1:], *self._parameters(name), _EPSILON)

    def _parameters(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        return self._state[f"{name}.weight"], self._state[f"{name}.bias"]
