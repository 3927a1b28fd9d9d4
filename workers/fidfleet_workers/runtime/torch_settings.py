"""Isolates torch's process-wide settings, such as TF32, which change what a model computes.

Both a generator and the calling program may change them. Neither's changes may affect the other, or
the next job.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

_backends: Any = torch.backends
_cuda, _cudnn, _mkldnn = _backends.cuda, _backends.cudnn, _backends.mkldnn


@dataclass(frozen=True)
class _Setting:
    """One process-wide setting: its getter, its setter and torch's default value."""

    read: Callable[[], object]
    write: Callable[[Any], object]
    default: object

    def value(self) -> object:
        """Read the setting, or return None if torch refuses to report it.

        Torch refuses once its old and new TF32 settings have been mixed.
        """
        try:
            return self.read()
        except RuntimeError:
            return None


def _attribute(owner: object, name: str, default: object) -> _Setting:
    return _Setting(lambda: getattr(owner, name), lambda v: setattr(owner, name, v), default)


def _precision(owner: Any, default: str = "none") -> _Setting:
    """Describe the `fp32_precision` setting of a backend or of one of its operations.

    Writing tries "none" first, which inherits the parent's value, so that a later change to the
    parent still takes effect.
    """

    def write(value: str) -> None:
        owner.fp32_precision = "none"
        if owner.fp32_precision != value:
            owner.fp32_precision = value

    return _Setting(lambda: owner.fp32_precision, write, default)


def _read_deterministic() -> tuple[bool, bool]:
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled(), warn_only


def _write_deterministic(value: tuple[bool, bool]) -> None:
    torch.use_deterministic_algorithms(value[0], warn_only=value[1])


def _write_default_device(name: str) -> None:
    torch.set_default_device(None if name == "cpu" else name)
    if name == "cpu":  # torch 2.9 keeps that None, and its get_default_device then fails on it
        vars(torch._GLOBAL_DEVICE_CONTEXT).pop("device_context", None)


# Written in this order, as old TF32 settings overwrite new ones, and general ones specific ones.
_SETTINGS = (
    _Setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"),
    _attribute(_cudnn, "allow_tf32", True),
    _precision(_backends),
    _precision(_cudnn),
    _precision(_cudnn.conv, "tf32"),
    _precision(_cudnn.rnn, "tf32"),
    _precision(_cuda.matmul),
    _precision(_mkldnn),
    _precision(_mkldnn.conv),
    _precision(_mkldnn.rnn),
    _precision(_mkldnn.matmul),
    _attribute(_cudnn, "enabled", True),
    _attribute(_cudnn, "benchmark", False),
    _attribute(_cudnn, "deterministic", False),
    _attribute(_mkldnn, "enabled", True),
    _attribute(_cuda.matmul, "allow_fp16_reduced_precision_reduction", True),
    _attribute(_cuda.matmul, "allow_bf16_reduced_precision_reduction", True),
    _attribute(_cuda.matmul, "allow_fp16_accumulation", False),
    _Setting(_cuda.flash_sdp_enabled, _cuda.enable_flash_sdp, True),
    _Setting(_cuda.mem_efficient_sdp_enabled, _cuda.enable_mem_efficient_sdp, True),
    _Setting(_cuda.math_sdp_enabled, _cuda.enable_math_sdp, True),
    _Setting(_read_deterministic, _write_deterministic, (False, False)),
    _Setting(torch.is_grad_enabled, torch.set_grad_enabled, True),
    _Setting(torch.get_default_dtype, torch.set_default_dtype, torch.float32),
    _Setting(lambda: str(torch.empty(0).device), _write_default_device, "cpu"),
)


class TorchSettings:
    """One generator's private copy of torch's settings.

    It starts from torch's defaults or, with `inherit`, from the present values.
    """

    def __init__(self, inherit: bool = False) -> None:
        self._values = _read_all() if inherit else [setting.default for setting in _SETTINGS]

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Apply these settings inside the block, and restore the caller's afterwards.

        Changes made inside the block are kept for this object's later blocks.
        """
        outer = _read_all()
        _write_all(self._values)
        try:
            yield
        finally:
            self._values = _read_all()
            _write_all(outer)


def full_precision(device: torch.device) -> AbstractContextManager[None]:
    """Force IEEE float32 on `device` inside the block, turning off TF32 and similar modes."""
    return _float32_mode(device, "ieee")


def tf32(device: torch.device) -> AbstractContextManager[None]:
    """Let convolutions and matrix products on `device` round their inputs to TF32 in the block.

    TF32 has float32's range, and 10 of its 23 bits of mantissa. Sums stay in float32.
    """
    return _float32_mode(device, "tf32")


@contextmanager
def _float32_mode(device: torch.device, mode: str) -> Iterator[None]:
    """Set how float32 is multiplied on `device` inside the block.

    Torch reports an inherited precision as if it had been set explicitly. The levels are therefore
    set from the most general to the most specific: one that does not follow its parent to `mode`
    must have an explicit value, which is restored afterwards.
    """
    if device.type == "cuda":
        levels = [_backends, _cudnn, _cudnn.conv, _cuda.matmul]
    else:
        levels = [_backends, _mkldnn, _mkldnn.conv, _mkldnn.matmul]
    changed = []
    for level in levels:
        if (before := level.fp32_precision) != mode:
            changed.append((level, before))
            level.fp32_precision = mode
    try:
        yield
    finally:
        for level, before in changed:
            level.fp32_precision = before


def _read_all() -> list[object]:
    return [setting.value() for setting in _SETTINGS]


def _write_all(values: list[object]) -> None:
    for setting, value in zip(_SETTINGS, values, strict=True):
        if value is not None and setting.value() != value:
            setting.write(value)
