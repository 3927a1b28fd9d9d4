"""Random values in which sample `i` depends on the seed and `i` alone.

They are made from Philox's raw output, which NumPy keeps the same in every version. It makes
no such promise for its distributions.
"""

from enum import IntEnum

import numpy as np
from scipy.special import ndtri

from fidfleet_storage.records.sets import Generator

_WORDS_PER_STEP = 4  # of Philox's counter


class _Purpose(IntEnum):
    NOISE = 0
    LABELS = 1
    SEEDS = 2
    SHUFFLE = 3


def normal(seed: int, draw: int, indices: range, size: int) -> np.ndarray:
    """(len(indices), size) float32 standard normal values; each `draw` is independent."""
    bits = _words(seed, _Purpose.NOISE, draw, indices, size)
    uniform = ((bits >> np.uint64(12)) + 0.5) * 2.0**-52
    return np.asarray(ndtri(uniform), dtype=np.float32)


def labels(generator: Generator, indices: range) -> np.ndarray:
    """The int64 class of each sample of a generator that has classes."""
    assert generator.classes
    numbers = np.arange(indices.start, indices.stop, dtype=np.uint64)
    if generator.labels == "random":
        numbers = _words(generator.seed, _Purpose.LABELS, 0, indices, 1)[:, 0]
    return (numbers % np.uint64(generator.classes)).astype(np.int64)


def seeds(seed: int, indices: range) -> list[int]:
    """32-bit seeds that never repeat within a job: a keyed permutation of the indices."""
    mixed = np.arange(indices.start, indices.stop, dtype=np.uint32)
    for key in _words(seed, _Purpose.SEEDS, 0, range(1), 4)[0].astype(np.uint32):
        mixed = (mixed ^ key) * np.uint32(0x9E3779B1)  # odd, so each step can be undone
        mixed ^= mixed >> np.uint32(15)
    return [int(value) for value in mixed]


def subsample(seed: int, total: int, count: int) -> list[int]:
    """`count` of the indices below `total`, ascending. A larger draw contains a smaller one."""
    return sorted(shuffle(seed, total)[:count].tolist())


def shuffle(seed: int, total: int) -> np.ndarray:
    return np.argsort(_words(seed, _Purpose.SHUFFLE, 0, range(1), total)[0], kind="stable")


def _words(seed: int, purpose: _Purpose, draw: int, indices: range, size: int) -> np.ndarray:
    # Each sample owns a stretch of the counter, so a whole batch takes one call.
    steps = -(-size // _WORDS_PER_STEP)
    philox = np.random.Philox(
        key=np.array([seed, purpose], dtype=np.uint64),
        counter=np.array([indices.start * steps, 0, draw, 0], dtype=np.uint64),
    )
    return philox.random_raw((len(indices), steps * _WORDS_PER_STEP))[:, :size]
