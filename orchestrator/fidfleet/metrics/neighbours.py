"""Nearest-neighbour searches in blocks, so that the full distance matrix is never held."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from fidfleet_workers.runtime.torch_settings import full_precision

BLOCK = 2048
_ROUNDING = 1e-5  # float32 error of a squared distance, relative to the two squared norms


class Distances(NamedTuple):
    """A block of squared distances. Its memory is used again for the next block.

    Attributes:
        rows: The rows of the first set that it covers.
        columns: Those of the second.
        row_minima: The smallest value in each row, which shows the few that need a closer look.
    """

    rows: slice
    columns: slice
    values: torch.Tensor
    row_minima: torch.Tensor


def squared_distances(a: torch.Tensor, b: torch.Tensor | None = None) -> Iterator[Distances]:
    """Yield the squared distances between the rows of `a` and of `b`, one block at a time.

    Without `b` they are within `a`: blocks below the diagonal are skipped, and a row's distance to
    itself is infinite. Equal rows have a distance of exactly zero.
    """
    is_within, b = b is None, a if b is None else b
    lengths_a, lengths_b = (torch.linalg.vector_norm(rows, dim=1).square() for rows in (a, b))
    memory = a.new_empty(min(len(a), BLOCK) * min(len(b), BLOCK))
    for i in range(0, len(a), BLOCK):
        for j in range(i if is_within else 0, len(b), BLOCK):
            rows, columns = slice(i, i + BLOCK), slice(j, j + BLOCK)
            of_rows, of_columns = lengths_a[rows], lengths_b[columns]
            block = memory[: len(of_rows) * len(of_columns)].view(len(of_rows), -1)
            torch.add(of_rows[:, None], of_columns, out=block)
            with full_precision(a.device), torch.autocast(a.device.type, enabled=False):
                block.addmm_(a[rows], b[columns].T, alpha=-2)
            if is_within and i == j:
                block.fill_diagonal_(torch.inf)
            minima = block.amin(dim=1)
            if (minima < (of_rows + of_columns.max()) * _ROUNDING).any():
                block.masked_fill_(block < (of_rows[:, None] + of_columns) * _ROUNDING, 0)
                minima = block.amin(dim=1)
            yield Distances(rows, columns, block, minima)


def nearest_within(rows: torch.Tensor, k: int) -> torch.Tensor:
    """Return the (N, k) squared distances from each row to its k nearest others, ascending."""
    best = rows.new_full((len(rows), k), torch.inf)
    for i, j, block, minima in squared_distances(rows):
        _improve(best[i], block, minima)
        if i != j:
            _improve(best[j], block.T, block.amin(dim=0))
    return best


def nearest_among(a: torch.Tensor, b: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each row of `a`'s k smallest squared distances to `b`, and the nearest's index."""
    best = a.new_full((len(a), k), torch.inf)
    nearest = torch.zeros(len(a), dtype=torch.int64, device=a.device)
    for i, j, block, minima in squared_distances(a, b):
        closer = indices(minima < best[i, 0])
        nearest[i][closer] = block[closer].argmin(dim=1) + j.start
        _improve(best[i], block, minima)
    return best, nearest


def indices(mask: torch.Tensor) -> torch.Tensor:
    """Return the positions at which a vector is true."""
    return mask.nonzero()[:, 0]


def _improve(best: torch.Tensor, block: torch.Tensor, minima: torch.Tensor) -> None:
    """Merge a block into each row's smallest values so far, in those rows that it can change."""
    rows, k = indices(minima < best[:, -1]), best.shape[1]
    found = block.index_select(0, rows).topk(min(k, block.shape[1]), largest=False).values
    best[rows] = torch.cat([best[rows], found], dim=1).topk(k, largest=False).values
