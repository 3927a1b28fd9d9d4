"""Choosing a device, and holding torch to full precision on it."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from fidfleet_storage.errors import Unfit, describe
from fidfleet_workers.cpus import usable_cpus


def open_device(name: str | None) -> torch.device:
    """The named device, or CUDA if there is one, after checking that it computes correctly."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        with current(device):
            ones = torch.ones(8, 8, dtype=torch.float32, device=device)
            if (ones @ ones).sum().item() != 512:
                raise ArithmeticError("it multiplies wrongly")
    except Exception as error:
        raise Unfit(
            f"The device {name!r} does not work ({describe(error)[:200]}). "
            "Give --device cpu, or a GPU that nvidia-smi lists, such as cuda:0."
        ) from error
    return device


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def memory_in_use(device: torch.device) -> int:
    """Bytes that this process holds on a GPU, or else the most that it has held of the host's."""
    if device.type == "cuda":
        return torch.cuda.memory_reserved(device)
    import resource  # not on Windows, where there are no workers either

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def current(device: torch.device) -> AbstractContextManager[object]:
    """Make `device` the one that a bare "cuda" means, so that no other GPU is touched."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From pinned memory the copy overlaps with the work that is already queued."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def to_host(tensor: torch.Tensor) -> np.ndarray:
    """Into pinned memory, which torch keeps for the next shard and need not page in again."""
    if tensor.is_cuda:
        tensor = torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor)
    return tensor.cpu().numpy()


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("can't allocate memory", "out of memory", "ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


@contextmanager
def cpu_threads() -> Iterator[int]:
    """Keep torch within this process's share of the CPU, and give back the caller's setting."""
    before = torch.get_num_threads()
    threads = min(before, usable_cpus())
    torch.set_num_threads(threads)
    try:
        yield threads
    finally:
        torch.set_num_threads(before)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turn off TF32 and its like, whatever the caller or a generator has switched on."""
    backends: Any = torch.backends
    if device.type == "cuda":
        switches = [backends.cudnn.conv, backends.cuda.matmul]
    else:
        switches = [backends.mkldnn.conv, backends.mkldnn.matmul]
    before = [switch.fp32_precision for switch in switches]
    for switch in switches:
        switch.fp32_precision = "ieee"
    try:
        yield
    finally:
        for switch, setting in zip(switches, before, strict=True):
            switch.fp32_precision = setting
