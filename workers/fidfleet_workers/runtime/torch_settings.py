"""Torch's process-wide switches, which change what a model computes and how.

A generator may set them, and so may a caller. Neither may reach the other, or the next job.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

Settings = Mapping[str, object]

_backends: Any = torch.backends


@dataclass(frozen=True)
class _Switch:
    read: Callable[[], object]
    write: Callable[[Any], object]
    default: object

    def value(self) -> object:
        """None where torch will not say, as once its old and new TF32 settings are mixed."""
        try:
            return self.read()
        except RuntimeError:
            return None


def _attribute(owner: object, name: str, default: object) -> _Switch:
    return _Switch(lambda: getattr(owner, name), lambda v: setattr(owner, name, v), default)


def _precision(owner: Any, default: str = "none") -> _Switch:
    def write(value: str) -> None:
        # "none" follows the setting above, and so lets a later change of that take effect.
        owner.fp32_precision = "none"
        if owner.fp32_precision != value:
            owner.fp32_precision = value

    return _Switch(lambda: owner.fp32_precision, write, default)


def _attention(kernel: str) -> _Switch:
    cuda = _backends.cuda
    return _Switch(
        getattr(cuda, f"{kernel}_sdp_enabled"), getattr(cuda, f"enable_{kernel}_sdp"), True
    )


def _write_deterministic(value: tuple[bool, bool]) -> None:
    torch.use_deterministic_algorithms(value[0], warn_only=value[1])


# In the order of writing: the older TF32 settings change the newer, and the general the specific.
_SWITCHES = {
    "matmul": _Switch(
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
    "deterministic": _Switch(
        lambda: (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ),
        _write_deterministic,
        (False, False),
    ),
    "gradients": _Switch(torch.is_grad_enabled, torch.set_grad_enabled, True),
    "dtype": _Switch(torch.get_default_dtype, torch.set_default_dtype, torch.float32),
    "device": _Switch(
        lambda: str(torch.get_default_device()),
        lambda name: torch.set_default_device(None if name == "cpu" else name),
        "cpu",
    ),
}


class TorchSettings:
    """One generator's own settings. They begin as torch's defaults."""

    def __init__(self) -> None:
        self._own: Settings = {name: switch.default for name, switch in _SWITCHES.items()}

    @contextmanager
    def applied(self) -> Iterator[None]:
        """What the block sets holds in later blocks too, and nowhere else."""
        outer = _read()
        _write(self._own)
        try:
            yield
        finally:
            self._own = _read()
            _write(outer)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turn off TF32 and its like, whatever the caller or a generator has switched on."""
    if device.type == "cuda":
        levels = [_backends, _backends.cudnn, _backends.cudnn.conv, _backends.cuda.matmul]
    else:
        levels = [_backends, _backends.mkldnn, _backends.mkldnn.conv, _backends.mkldnn.matmul]
    # Torch reports the value that a setting inherits as if it were its own. So they are set from
    # the top, and one that has not followed the one above it is known to have its own to give back.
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


def _read() -> Settings:
    return {name: switch.value() for name, switch in _SWITCHES.items()}


def _write(settings: Settings) -> None:
    for name, switch in _SWITCHES.items():
        if settings[name] is not None and switch.value() != settings[name]:
            switch.write(settings[name])
