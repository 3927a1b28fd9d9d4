"""Seeds the global random state, for generators that use it instead of `Batch.noise`."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


class GlobalRandom:
    """The global random number generators of torch, NumPy and Python, handled as one."""

    def __init__(self, device: torch.device) -> None:
        self._torch = _torch_generators(device)
        self.used = False
        """Whether anything drew from them inside `seeded`."""

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Seed all of them for the block, and restore the caller's states afterwards."""
        torch_states = [generator.get_state() for generator in self._torch]
        numpy_state, python_state = np.random.get_state(), random.getstate()
        for generator in self._torch:
            generator.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        fresh = self._fingerprint()
        try:
            yield
            self.used |= self._fingerprint() != fresh
        finally:
            for generator, state in zip(self._torch, torch_states, strict=True):
                generator.set_state(state)
            np.random.set_state(numpy_state)
            random.setstate(python_state)

    def _fingerprint(self) -> tuple[object, ...]:
        numpy_state: Any = np.random.get_state()
        torch_states = (generator.get_state().numpy().tobytes() for generator in self._torch)
        return *torch_states, numpy_state[1].tobytes(), numpy_state[2], random.getstate()


def _torch_generators(device: torch.device) -> list[torch.Generator]:
    if device.type == "cuda":
        return [torch.default_generator, torch.cuda.default_generators[device.index]]
    if device.type == "mps":
        return [torch.default_generator, torch.mps._get_default_mps_generator()]
    return [torch.default_generator]
