"""Chooses a torch device, moves tensors to and from it, and reports its memory use."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch

from fidfleet_storage.errors import WorkerUnusable, describe
from fidfleet_workers.runtime.cpus import usable_cpus

_LARGE_PIXELS, _CACHED_PIXELS = 1 << 24, 1 << 19


def open_device(name: str | None) -> torch.device:
    """Return the named device, after checking that it computes a small product correctly.

    If `name` is None, the device is CUDA where there is a GPU, and otherwise the CPU.

    Raises:
        WorkerUnusable: The device does not work, or no device was named and torch cannot use the
            machine's GPU.
    """
    name = name or _default_device()
    try:
        device = torch.device(name)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        with use_device(device):
            ones = torch.ones(8, 8, dtype=torch.float32, device=device)
            if (ones @ ones).sum().item() != 512:
                raise ArithmeticError("a test matrix product gave the wrong result")
    except Exception as error:
        raise WorkerUnusable(
            f"The device {name!r} does not work ({describe(error)[:200]}). "
            "Give --device cpu, or a GPU that nvidia-smi lists, such as cuda:0."
        ) from error
    return device


def _default_device() -> str:
    """Return "cuda" if it is available, or "cpu" if the machine has no GPU.

    An unusable GPU is an error, because falling back to the CPU would turn minutes into hours.
    """
    with warnings.catch_warnings(record=True, action="always") as caught:
        if torch.cuda.is_available():
            return "cuda"
        # Torch warns only once per process, so also count the GPUs, which includes unusable ones.
        count = torch.cuda.device_count()
    causes = [str(each.message) for each in caught if "CUDA init" in str(each.message)]
    if not (causes or count):
        return "cpu"
    cause = " ".join("".join(causes[:1]).split())[:200] or "its driver may be too old for it"
    raise WorkerUnusable(
        f"This machine has a GPU that torch {torch.__version__} cannot use ({cause}). Update the "
        "NVIDIA driver, install a torch that is built for it, or give --device cpu."
    )


def device_name(device: torch.device) -> str:
    """Return the model name of a CUDA GPU, or the type of any other device, such as "cpu"."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def has_tf32(device: torch.device) -> bool:
    """Whether a device has tensor cores for TF32, as NVIDIA's GPUs have from Ampere on."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0)


def memory_in_use(device: torch.device) -> int:
    """Return the bytes that torch has reserved on a CUDA device, or else the process's peak RSS."""
    if device.type == "cuda":
        return torch.cuda.memory_reserved(device)
    import resource  # imported late because Windows lacks it; workers never run there

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def use_device(device: torch.device) -> AbstractContextManager[object]:
    """Make `device` the current CUDA device inside the block. Do nothing for other devices.

    Code that asks for "cuda" without an index then uses this GPU and touches no other.
    """
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Move a tensor to `device`.

    A copy from the CPU to CUDA goes through pinned memory, so that it overlaps with queued work.
    """
    if device.type == "cuda" and tensor.is_cpu:
        if 0 in tensor.stride():  # an expanded tensor cannot be pinned
            tensor = tensor.contiguous()
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def to_host(tensor: torch.Tensor) -> np.ndarray:
    """Return a tensor as a NumPy array in host memory.

    A CUDA tensor is copied into pinned memory, which torch caches, so that the next shard reuses
    the buffer without paging it in again.
    """
    if tensor.is_cuda:
        tensor = torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor)
    return tensor.cpu().numpy()


def to_cpu_if_mps(tensor: torch.Tensor) -> torch.Tensor:
    """Move a tensor from an Apple GPU to the CPU, and leave any other where it is.

    Apple's GPUs do not support float64, uneven pooling or antialiasing.
    """
    return tensor.cpu() if tensor.device.type == "mps" else tensor


def shrink_in_pieces(
    shrink: Callable[[torch.Tensor], torch.Tensor], images: torch.Tensor
) -> torch.Tensor:
    """Apply the resize function `shrink` to (N, C, H, W) images, in pieces that limit its memory.

    A float copy of a very large image takes a gigabyte, and a copy of one channel a third of that.
    On a CPU, the copy of a few images at a time stays in the cache.
    """
    pixels = images.shape[2] * images.shape[3]
    if pixels >= _LARGE_PIXELS:
        return torch.cat([shrink(channel) for channel in images.split(1, dim=1)], dim=1)
    if len(images) > (
        few := max(2, (_CACHED_PIXELS if images.is_cpu else _LARGE_PIXELS) // pixels)
    ):
        return torch.cat([shrink(some) for some in images.split(few)])
    return shrink(images)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation, on the host or on a GPU."""
    phrases = ("can't allocate memory", "out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    )


@contextmanager
def limit_torch_threads(limit: int | None = None) -> Iterator[int]:
    """Limit torch's threads inside the block, by default to `usable_cpus`. Yield their number."""
    before = torch.get_num_threads()
    threads = min(before, limit or usable_cpus())
    torch.set_num_threads(threads)
    try:
        yield threads
    finally:
        torch.set_num_threads(before)
