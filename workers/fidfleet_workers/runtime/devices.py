"""Choosing a device, and holding torch to full precision on it."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch

from fidfleet_storage.errors import WorkerUnusable, describe
from fidfleet_workers.runtime.cpus import usable_cpus

_LARGE_PIXELS = 1 << 24


def open_device(name: str | None) -> torch.device:
    """The named device, or CUDA if there is one, after checking that it computes correctly."""
    name = name or _default_device()
    try:
        device = torch.device(name)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        with current(device):
            ones = torch.ones(8, 8, dtype=torch.float32, device=device)
            if (ones @ ones).sum().item() != 512:
                raise ArithmeticError("it multiplies wrongly")
    except Exception as error:
        raise WorkerUnusable(
            f"The device {name!r} does not work ({describe(error)[:200]}). "
            "Give --device cpu, or a GPU that nvidia-smi lists, such as cuda:0."
        ) from error
    return device


def _default_device() -> str:
    """A GPU that is there and cannot be used must not turn minutes into hours on the CPU."""
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return "cuda"
        # Torch complains only once, but counts the GPUs without needing them to work.
        count = torch.cuda.device_count()
    causes = [str(each.message) for each in complaints if "CUDA init" in str(each.message)]
    if not (causes or count):
        return "cpu"
    cause = " ".join("".join(causes[:1]).split())[:200] or "its driver may be too old for it"
    raise WorkerUnusable(
        f"This machine has a GPU that torch {torch.__version__} cannot use ({cause}). Update the "
        "NVIDIA driver, install a torch that is built for it, or give --device cpu."
    )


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
        if 0 in tensor.stride():  # an expanded tensor cannot be pinned
            tensor = tensor.contiguous()
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def to_host(tensor: torch.Tensor) -> np.ndarray:
    """Into pinned memory, which torch keeps for the next shard and need not page in again."""
    if tensor.is_cuda:
        tensor = torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor)
    return tensor.cpu().numpy()


def on_capable_device(tensor: torch.Tensor) -> torch.Tensor:
    """For float64, uneven pooling and antialiasing, which Apple's GPUs leave to the CPU."""
    return tensor.cpu() if tensor.device.type == "mps" else tensor


def by_channel_if_large(
    shrink: Callable[[torch.Tensor], torch.Tensor], images: torch.Tensor
) -> torch.Tensor:
    """A float copy of a very large image takes a gigabyte, and of one channel a third of that."""
    if images.shape[2] * images.shape[3] < _LARGE_PIXELS:
        return shrink(images)
    return torch.cat([shrink(channel) for channel in images.split(1, dim=1)], dim=1)


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("can't allocate memory", "out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED")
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
