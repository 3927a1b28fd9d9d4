"""The Kernel Inception Distance. It is unbiased, and so can be negative."""

import numpy as np

from fidfleet.metrics.metric import IN_MEMORY, Metric, MetricInputs
from fidfleet_storage.records.result import MetricValue
from fidfleet_workers.runtime.cpus import map_on_cores

_SUBSETS, _SUBSET_SIZE = 100, 1000
_SEED = 2020  # torch-fidelity's
_BLOCK = 1000


def _compute(inputs: MetricInputs) -> MetricValue:
    x, y = sets = inputs.samples.features, inputs.reference.features
    size, random = min(_SUBSET_SIZE, *map(len, sets)), np.random.RandomState(_SEED)
    count = 1 if max(map(len, sets)) == size else _SUBSETS
    subsets = [
        [random.choice(len(rows), size, replace=False) for rows in sets] for _ in range(count)
    ]
    in_x, in_y = np.array(subsets).swapaxes(0, 1)
    within = _kernel_sums(x, in_x, x, in_x) + _kernel_sums(y, in_y, y, in_y)
    values = within / (size * (size - 1)) - 2 * _kernel_sums(x, in_x, y, in_y) / size**2
    details: dict[str, float] = {"subset_size": size}
    if count > 1:  # a single subset, which is the whole set, has no standard deviation
        details["deviation"] = float(np.std(values))
    return MetricValue(float(np.mean(values)), details=details)


def _kernel_sums(a: np.ndarray, in_a: np.ndarray, b: np.ndarray, in_b: np.ndarray) -> np.ndarray:
    """For each subset, sum the kernel over its pairs of two different rows.

    `in_a` and `in_b` list the rows of `a` and `b` in each subset. The subsets of small sets overlap
    so much that it is quicker to compute the kernel of every pair once.
    """
    is_within = in_a is in_b

    def of_subset(subset: int) -> float:
        rows = a[in_a[subset]]
        return float(_kernel(rows, None if is_within else b[in_b[subset]]).sum(1).sum(dtype=float))

    if len(a) * len(b) >= in_a.size * in_b.shape[1]:
        return np.array(map_on_cores(of_subset, range(len(in_a))))
    has_a, has_b = np.zeros((len(in_a), len(a))), np.zeros((len(in_b), len(b)))
    np.put_along_axis(has_a, in_a, 1, axis=1)
    np.put_along_axis(has_b, in_b, 1, axis=1)

    def of_block(starts: tuple[int, int]) -> np.ndarray:
        i, j = (slice(start, start + _BLOCK) for start in starts)
        kernel = _kernel(a[i], None if is_within and i == j else b[j])
        sums = (has_a[:, i] @ kernel * has_b[:, j]).sum(axis=1)
        return np.asarray(sums * (2 if is_within and i != j else 1))

    starts = range(0, len(a), _BLOCK)
    blocks = ((i, j) for i in starts for j in range(i if is_within else 0, len(b), _BLOCK))
    return np.asarray(np.sum(map_on_cores(of_block, blocks), axis=0))


def _kernel(x: np.ndarray, y: np.ndarray | None) -> np.ndarray:
    """Return (x·y / D + 1)³ − 1 for each pair of rows. Without `y`, the diagonal is zero.

    The 1 cancels in KID, and leaving it out keeps more of float32's digits.
    """
    products = x @ (x if y is None else y).T
    products *= 1 / x.shape[1]
    kernel = products + 3
    kernel *= products
    kernel += 3
    kernel *= products
    if y is None:
        np.fill_diagonal(kernel, 0)
    return np.asarray(kernel)


KID = Metric(
    "kid", _compute, summary="Kernel distance", needs_reference_images=True, max_images=IN_MEMORY
)
