"""Isolates torch's process-wide settings, such as TF32, which change what a model computes.

Both a generator and the calling program may change them. Neither's changes may affect the other, or
the next job.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

SettingValues = Mapping[str, object]

_backends: Any = torch.backends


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


def _attention(kernel: str) -> _Setting:
    cuda = _backends.cuda
    return _Setting(
        getattr(cuda, f"{kernel}_sdp_enabled"), getattr(cuda, f"enable_{kernel}_sdp"), True
    )


def _write_deterministic(value: tuple[bool, bool]) -> None:
    torch.use_deterministic_algorithms(value[0], warn_only=value[1])


# Written in this order, as old TF32 settings overwrite new ones, and general ones specific ones.
_SETTINGS = {
    "matmul": _Setting(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"
    ),
    "cudnn.allow_tf32": _attribute(_backends.cudnn, "allow_tf32", True),
    "precision": _precision(_backends),
    "cudnn precision": _precision(_backends.cudnn),
    "cudnn.conv precision": _precision(_backends.cudnn.conv, "tf32"),
    "cudnn.rnn precision": _precision(_backends.cudnn.rnn, "tf32"),
    "cuda.matmul precision": _precision(_backends.cuda.matmul),
    "mkldnn precision": _precision(_backends.mkldnn),
    "mkldnn.conv precision": _precision(_backends.mkldnn.conv),
    "mkldnn.rnn precision": _precision(_backends.mkldnn.rnn),
    "mkldnn.matmul precision": _precision(_backends.mkldnn.matmul),
    "cudnn.enabled": _attribute(_backends.cudnn, "enabled", True),
    "cudnn.benchmark": _attribute(_backends.cudnn, "benchmark", False),
    "cudnn.deterministic": _attribute(_backends.cudnn, "deterministic", False),
    "mkldnn.enabled": _attribute(_backends.mkldnn, "enabled", True),
    **{
        name: _attribute(_backends.cuda.matmul, name, default)
        for name, default in (
            ("allow_fp16_reduced_precision_reduction", True),
            ("allow_bf16_reduced_precision_reduction", True),
            ("allow_fp16_accumulation", False),
        )
    },
    **{f"{kernel} attention": _attention(kernel) for kernel in ("flash", "mem_efficient", "math")},
    "deterministic": _Setting(
        lambda: (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ),
        _write_deterministic,
        (False, False),
    ),
    "gradients": _Setting(torch.is_grad_enabled, torch.set_grad_enabled, True),
    "dtype": _Setting(torch.get_default_dtype, torch.set_default_dtype, torch.float32),
    "device": _Setting(
        lambda: str(torch.get_default_device()),
        lambda name: torch.set_default_device(None if name == "cpu" else name),
        "cpu",
    ),
}


class TorchSettings:
    """One generator's private copy of torch's settings, which starts from torch's defaults."""

    def __init__(self) -> None:
        self._values: SettingValues = {name: setting.default for name, setting in _SETTINGS.items()}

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


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Force IEEE float32 on `device` inside the block, turning off TF32 and similar modes.

    Torch reports an inherited precision as if it had been set explicitly. The levels are therefore
    set from the most general to the most specific: one that does not follow its parent to "ieee"
    must have an explicit value, which is restored afterwards.
    """
    if device.type == "cuda":
        levels = [_backends, _backends.cudnn, _backends.cudnn.conv, _backends.cuda.matmul]
    else:
        levels = [_backends, _backends.mkldnn, _backends.mkldnn.conv, _backends.mkldnn.matmul]
    changed = []
    for level in levels:
        if (before := level.fp32_precision) != "ieee":
            changed.append((level, before))
            level.fp32_precision = "ieee"
    try:
        yield
    finally:
        for level, before in changed:
            level.fp32_precision = before


def _read_all() -> SettingValues:
    return {name: setting.value() for name, setting in _SETTINGS.items()}


def _write_all(values: SettingValues) -> None:
    for name, setting in _SETTINGS.items():
        if values[name] is not None and setting.value() != values[name]:
            setting.write(values[name])
