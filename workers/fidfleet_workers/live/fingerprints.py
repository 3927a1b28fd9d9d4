"""A 64-bit hash of each image, computed on its device so that the pixels need not leave it.

It is the sum of the image's 32-bit words, each times its own random 64-bit key. Two different
images collide with a probability of at most 2^-32. It would not resist an attacker, so boards,
whose entrants are not trusted, take only files.
"""

from functools import lru_cache

import numpy as np
import torch
from torch.nn import functional

from fidfleet_storage.digest import sha256
from fidfleet_workers.runtime.devices import to_device

_WORDS_AT_ONCE = 1 << 21


def fingerprints(images: torch.Tensor) -> torch.Tensor:
    """Hash (N, 3, H, W) uint8 images, with their size, into an (N,) int64 tensor."""
    height, width = images.shape[2:]
    length = -(-3 * height * width // 4)
    keys = _keys((length + 1).bit_length(), images.device)
    sums = []
    for some in images.split(max(1, _WORDS_AT_ONCE // length)):
        padded = functional.pad(some.flatten(1), (0, 4 * length - 3 * height * width))
        sums.append(padded.contiguous().view(torch.int32).long().mul_(keys[2 : length + 2]).sum(1))
    return torch.cat(sums) + keys[0] * height + keys[1] * width


def digest_in_any_order(prints: np.ndarray) -> str:
    """Hash a set's fingerprints, so that shuffling the set does not change the result."""
    return sha256(np.sort(prints).astype("<i8").tobytes())


@lru_cache(8)
def _keys(log_count: int, device: torch.device) -> torch.Tensor:
    words = np.random.Philox(key=0).random_raw(1 << log_count)  # the same in every NumPy version
    return to_device(torch.from_numpy(words.view(np.int64)), device)
