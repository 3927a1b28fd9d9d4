"""Feeds a stream of images through networks, in the way that suits the device."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import groupby
from typing import TypeVar

import torch

from fidfleet_storage.errors import BadInput
from fidfleet_storage.prefetch import prefetch_map
from fidfleet_workers.runtime.torch_settings import full_precision

K = TypeVar("K")

_GPU_BATCH = 125  # divides the default shard size evenly
_GPU_BATCH_PIXELS = 1 << 28  # a batch of very large images ends early at this many pixels
_CPU_TOTAL_PIXELS = 1 << 26  # the limit for the batches of all the cores together
_CPU_BATCH_PIXELS = 8 * 299**2


def network_batch_size(device: torch.device, requested: int | None, side: int) -> int:
    """Choose the batch size for a network whose input is `side` pixels square.

    `requested` is the user's choice, if any. On a CPU it is capped: a small batch stays in the
    cache, and since each core holds its own batch, a size meant for a GPU would exhaust memory.
    There it is 2 by default, or more for a network with a far smaller input than Inception's.
    """
    if device.type != "cpu":
        return requested or _GPU_BATCH
    usual = min(max(2, 299**2 // side**2), _GPU_BATCH)
    return min(requested or usual, max(1, _CPU_BATCH_PIXELS // side**2))


def run_batches(
    groups: Iterable[torch.Tensor],
    total: int,
    step: Callable[[Sequence[torch.Tensor]], Mapping[K, torch.Tensor]],
    batch_size: int,
    device: torch.device,
    threads: int,
    on_progress: Callable[[int], None],
) -> dict[K, torch.Tensor]:
    """Apply `step` to the images in batches, and concatenate its outputs in order.

    On a CPU each core processes whole batches. That is faster than splitting each convolution
    between cores, and the result does not depend on the number of cores. Outputs are copied into
    preallocated tensors, because keeping many small ones would fragment memory.

    Args:
        groups: Tensors of consecutive images that have the same size. They are regrouped into
            batches.
        total: The number of images expected. It is an error if fewer arrive.
        step: Maps one batch, given as a list of such tensors, to outputs with a row for each image.
        batch_size: The largest number of images in a batch.
        device: The device that `step` runs on.
        threads: The number of batches to process at once on a CPU.
        on_progress: Called after each batch with the number of images done so far.
    """

    def step_in_one_thread(batch: list[torch.Tensor]) -> tuple[int, Mapping[K, torch.Tensor]]:
        if torch.get_num_threads() != 1:
            torch.set_num_threads(1)  # OpenMP's setting is per thread, so set it in each
        return sum(map(len, batch)), step(batch)

    def on_cpu() -> Generator[tuple[int, Mapping[K, torch.Tensor]]]:
        with full_precision(device):  # set for all the threads, so that none changes it back
            batches = _batches(groups, batch_size, _CPU_TOTAL_PIXELS)
            yield from prefetch_map(step_in_one_thread, batches, threads, _memory_share)

    def on_gpu() -> Generator[tuple[int, Mapping[K, torch.Tensor]]]:
        for batch in _batches(groups, batch_size, _GPU_BATCH_PIXELS):
            # Each group would cost its own dozen kernel launches, to resize it.
            by_size = (list(run) for _, run in groupby(batch, lambda group: group.shape[1:]))
            merged = [torch.cat(run) if len(run) > 1 else run[0] for run in by_size]
            yield sum(map(len, batch)), step(merged)

    joined: dict[K, torch.Tensor] = {}
    done = 0
    with closing(on_cpu() if device.type == "cpu" else on_gpu()) as results:
        for count, outputs in results:
            for key, output in outputs.items():
                if key not in joined:
                    joined[key] = output.new_empty((total, *output.shape[1:]))
                joined[key][done : done + count] = output
            done += count
            on_progress(done)
    if done != total:
        raise BadInput(f"A shard has {done} of its {total} images. Submit its inputs again.")
    return joined


def _memory_share(batch: list[torch.Tensor]) -> float:
    """Return the fraction of the CPU's pixel budget that a batch takes."""
    return sum(group.numel() // 3 for group in batch) / _CPU_TOTAL_PIXELS


def _batches(
    groups: Iterable[torch.Tensor], size: int, max_pixels: int
) -> Iterator[list[torch.Tensor]]:
    """Regroup images into batches of `size`, ending a batch early once it has `max_pixels`."""
    batch: list[torch.Tensor] = []
    count = pixels = 0
    for group in groups:
        while len(group):
            taken, group = group[: size - count], group[size - count :]
            batch.append(taken)
            count, pixels = count + len(taken), pixels + taken.numel() // 3
            if count == size or pixels >= max_pixels:
                yield batch
                batch, count, pixels = [], 0, 0
    if batch:
        yield batch
