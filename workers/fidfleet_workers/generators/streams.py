"""Random values in which those of sample `i` depend only on the seed and on `i`.

They are computed from the raw output of the Philox generator, which NumPy keeps the same in every
version. It makes no such promise for its distributions.
"""

from enum import IntEnum

import numpy as np
import scipy

from fidfleet_storage.records.sets import Generator

_WORDS_PER_STEP = 4  # Philox gives four 64-bit words for each step of its counter


class _Purpose(IntEnum):
    """Part of the Philox key, so that each use of a seed gets an independent stream."""

    NOISE = 0
    LABELS = 1
    SEEDS = 2
    SHUFFLE = 3


def normal(seed: int, draw: int, indices: range, size: int) -> np.ndarray:
    """Draw standard normal float32 values of shape (len(indices), size).

    `draw` counts the earlier calls for the same samples. Each count gives independent values.
    """
    bits = _words(seed, _Purpose.NOISE, draw, indices, size)
    uniform = ((bits >> np.uint64(12)) + 0.5) * 2.0**-52
    return np.asarray(scipy.special.ndtri(uniform), dtype=np.float32)


def labels(generator: Generator, indices: range) -> np.ndarray:
    """Assign an int64 class to each sample. The generator must have classes."""
    assert generator.classes
    numbers = np.arange(indices.start, indices.stop, dtype=np.uint64)
    if generator.labels == "random":
        numbers = _words(generator.seed, _Purpose.LABELS, 0, indices, 1)[:, 0]
    return (numbers % np.uint64(generator.classes)).astype(np.int64)


def seeds(seed: int, indices: range) -> list[int]:
    """Derive a 32-bit seed for each sample, by a keyed permutation so that none repeats."""
    mixed = np.arange(indices.start, indices.stop, dtype=np.uint32)
    for key in _words(seed, _Purpose.SEEDS, 0, range(1), 4)[0].astype(np.uint32):
        mixed = (mixed ^ key) * np.uint32(0x9E3779B1)  # an odd multiplier keeps this invertible
        mixed ^= mixed >> np.uint32(15)
    return [int(value) for value in mixed]


def subsample(seed: int, total: int, count: int) -> list[int]:
    """Choose `count` random indices below `total`, in ascending order.

    With the same seed and total, a larger subsample contains every smaller one.
    """
    return sorted(shuffle(seed, total)[:count].tolist())


def shuffle(seed: int, total: int) -> np.ndarray:
    """Return a random permutation of `range(total)` that is determined by `seed`."""
    return np.argsort(_words(seed, _Purpose.SHUFFLE, 0, range(1), total)[0], kind="stable")


def _words(seed: int, purpose: _Purpose, draw: int, indices: range, size: int) -> np.ndarray:
    """Generate `size` random uint64 words for each sample.

    Samples use consecutive ranges of the Philox counter, so one call serves a whole batch.
    """
    steps = -(-size // _WORDS_PER_STEP)
    philox = np.random.Philox(
        key=np.array([seed, purpose], dtype=np.uint64),
        counter=np.array([indices.start * steps, 0, draw, 0], dtype=np.uint64),
    )
    return philox.random_raw((len(indices), steps * _WORDS_PER_STEP))[:, :size]
