"""What a generator is given."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import torch

from fidfleet_storage.records.sets import Generator
from fidfleet_workers.generators import streams
from fidfleet_workers.runtime.devices import to_device


class Batch:
    """Consecutive samples to generate. Nothing in it depends on how a job was cut up."""

    def __init__(
        self,
        generator: Generator,
        indices: range,
        device: torch.device,
        prompts: Sequence[str] | None = None,
    ) -> None:
        self._generator, self._prompts, self._draws = generator, prompts, 0
        self.indices = indices
        """The sample numbers."""
        self.device = device

    def __len__(self) -> int:
        return len(self.indices)

    def noise(self, *shape: int) -> torch.Tensor:
        """Standard normal float32 of shape `(len(self), *shape)`. Each call is a new draw."""
        values = streams.normal(self._generator.seed, self._draws, self.indices, math.prod(shape))
        self._draws += 1
        return to_device(torch.from_numpy(values).reshape(len(self), *shape), self.device)

    @cached_property
    def prompts(self) -> list[str] | None:
        """One for each sample, going round the prompts file; None without --prompts."""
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
