"""Seeds the global random state, for generators that use it instead of `Batch.noise`."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
    def preserved(self) -> Iterator[None]:
        """Restore the caller's states after the block."""
        with ExitStack() as restore:
            for generator in self._torch:
                restore.callback(generator.set_state, generator.get_state())
            restore.callback(np.random.set_state, np.random.get_state())
            restore.callback(random.setstate, random.getstate())
            yield

    def seed(self, seed: int) -> None:
        """Seed all of them with a 32-bit number."""
        for generator in self._torch:
            generator.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Seed all of them for the block, and restore the caller's states afterwards."""
        with self.preserved():
            self.seed(seed)
            fresh = self._fingerprint()
            yield
            self.used |= self._fingerprint() != fresh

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
