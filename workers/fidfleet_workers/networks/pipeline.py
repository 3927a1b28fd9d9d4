"""Feeds a stream of images through networks, in the way that suits the device."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import TypeVar

import torch

from fidfleet_storage.errors import BadInput
from fidfleet_storage.prefetch import prefetch_map
from fidfleet_workers.runtime.torch_settings import full_precision

K = TypeVar("K")

_BATCH_PIXELS = 1 << 28  # cuts a batch of very large images short
_CPU_PIXELS = 1 << 26  # in the batches that all the cores hold together
_CPU_BATCH_PIXELS = 8 * 299**2


def network_batch_size(device: torch.device, asked: int | None, side: int) -> int:
    """For a network whose input is `side` pixels wide."""
    if device.type != "cpu":
        return asked or 125  # which divides the default shard
    # A small batch stays in the cache. Each core holds one, so a GPU's size would exhaust memory.
    return min(asked or 2, max(1, _CPU_BATCH_PIXELS // side**2))


def run_batches(
    runs: Iterable[torch.Tensor],
    total: int,
    step: Callable[[Sequence[torch.Tensor]], Mapping[K, torch.Tensor]],
    batch_size: int,
    device: torch.device,
    threads: int,
    on_progress: Callable[[int], None],
) -> dict[K, torch.Tensor]:
    """Apply `step` to batches of the `total` images in `runs`, and join its outputs in order.

    On a CPU each core takes whole batches. That beats sharing each convolution between cores,
    and the result does not depend on their number.
    """

    def alone(batch: list[torch.Tensor]) -> tuple[int, Mapping[K, torch.Tensor]]:
        if torch.get_num_threads() != 1:
            torch.set_num_threads(1)  # OpenMP keeps this setting for each thread
        return sum(map(len, batch)), step(batch)

    def on_cpu() -> Generator[tuple[int, Mapping[K, torch.Tensor]]]:
        with full_precision(device):
            yield from prefetch_map(
                alone, _batches(runs, batch_size, _CPU_PIXELS), threads, _memory_share
            )

    def on_gpu() -> Generator[tuple[int, Mapping[K, torch.Tensor]]]:
        for batch in _batches(runs, batch_size, _BATCH_PIXELS):
            with full_precision(device):  # not around the generator, whose precision is its own
                outputs = step(batch)
            yield sum(map(len, batch)), outputs

    # Copied into place as they come: many small tensors would keep freed memory from being reused.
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
    return sum(run.numel() // 3 for run in batch) / _CPU_PIXELS


def _batches(
    runs: Iterable[torch.Tensor], size: int, most_pixels: int
) -> Iterator[list[torch.Tensor]]:
    batch: list[torch.Tensor] = []
    count = pixels = 0
    for run in runs:
        while len(run):
            taken, run = run[: size - count], run[size - count :]
            batch.append(taken)
            count, pixels = count + len(taken), pixels + taken.numel() // 3
            if count == size or pixels >= most_pixels:
                yield batch
                batch, count, pixels = [], 0, 0
    if batch:
        yield batch
