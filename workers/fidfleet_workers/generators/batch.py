"""The input that a generator's sampling function receives."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import torch

from fidfleet_storage.records.sets import Generator
from fidfleet_workers.generators import streams
from fidfleet_workers.runtime.devices import to_device


class Batch:
    """The noise, seeds, labels and prompts for a range of consecutive samples.

    The values for sample `i` depend only on the job and on `i`, never on how the job was split into
    shards and batches. `len(batch)` is the number of images to generate.

    Attributes:
        indices: The indices of these samples within the job.
        device: The device to generate on. `noise` and `labels` are already on it.
        seeds: A 32-bit seed for each sample, distinct within the job.
        labels: An int64 tensor with each sample's class, or None without `--classes`.
        prompts: A text prompt for each sample, or None without `--prompts`.
    """

    def __init__(
        self,
        generator: Generator,
        indices: range,
        device: torch.device,
        prompts: Sequence[str] | None = None,
    ) -> None:
        """Create a batch. fidfleet does this itself before each call of a sampling function.

        Args:
            generator: The job's generator record, which supplies the seed, the number of classes
                and how labels are assigned.
            indices: The consecutive indices of the samples to generate.
            device: The device on which to place noise and labels.
            prompts: All of the job's prompts, not only this batch's, or None if it has none. Sample
                `i` gets `prompts[i % len(prompts)]`.
        """
        self._generator, self._prompts, self._draws = generator, prompts, 0
        self.indices = indices
        self.device = device

    def __len__(self) -> int:
        return len(self.indices)

    def noise(self, *shape: int) -> torch.Tensor:
        """Draw standard normal noise for every sample in the batch.

        Each call gives new, independent values. A sample's noise depends only on the job's seed,
        the sample's index, `shape` and the number of earlier calls on this batch.

        Args:
            *shape: The shape of one sample's noise, without the batch dimension, as in `noise(512)`
                or `noise(4, 64, 64)`.

        Returns:
            A float32 tensor of shape `(len(self), *shape)` on `self.device`.
        """
        values = streams.normal(self._generator.seed, self._draws, self.indices, math.prod(shape))
        self._draws += 1
        return to_device(torch.from_numpy(values).reshape(len(self), *shape), self.device)

    @cached_property
    def prompts(self) -> list[str] | None:
        """Each sample's prompt, cycling through the prompts file; None without --prompts."""
        listed = self._prompts
        return [listed[i % len(listed)] for i in self.indices] if listed else None

    @cached_property
    def seeds(self) -> list[int]:
        """A 32-bit seed for each sample, distinct within the job."""
        return streams.seeds(self._generator.seed, self.indices)

    @cached_property
    def labels(self) -> torch.Tensor | None:
        """An int64 class for each sample, on the device; None without --classes."""
        if self._generator.classes is None:
            return None
        labels = streams.labels(self._generator, self.indices)
        return to_device(torch.from_numpy(labels), self.device)


Sampler = Callable[[Batch], torch.Tensor]
