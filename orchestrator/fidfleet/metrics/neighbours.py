"""Nearest-neighbour searches in blocks, so that the full distance matrix is never held."""

from collections.abc import Iterator

import torch

from fidfleet_workers.runtime.torch_settings import full_precision

BLOCK = 2048
_ROUNDING = 1e-5  # float32 error of a squared distance, relative to the two squared norms


def squared_distances(
    a: torch.Tensor, b: torch.Tensor, upper: bool = False
) -> Iterator[tuple[slice, slice, torch.Tensor]]:
    """Yield the squared distances between the rows of `a` and of `b`, one block at a time.

    Each block comes after the slices of `a` and `b` that it covers. With `upper`, blocks below the
    diagonal are skipped. Equal rows have a distance of exactly zero.
    """
    lengths_a, lengths_b = (torch.linalg.vector_norm(rows, dim=1).square() for rows in (a, b))
    for i in range(0, len(a), BLOCK):
        for j in range(i if upper else 0, len(b), BLOCK):
            rows, columns = slice(i, i + BLOCK), slice(j, j + BLOCK)
            lengths = lengths_a[rows, None] + lengths_b[columns]
            with full_precision(a.device), torch.autocast(a.device.type, enabled=False):
                block = torch.addmm(lengths, a[rows], b[columns].T, alpha=-2)
            yield rows, columns, block.masked_fill_(block < lengths.mul_(_ROUNDING), 0)


def nearest_within(rows: torch.Tensor, k: int) -> torch.Tensor:
    """Return the (N, k) squared distances from each row to its k nearest others, ascending."""
    best = rows.new_full((len(rows), k), torch.inf)
    for i, j, block in squared_distances(rows, rows, upper=True):
        if i == j:
            block.fill_diagonal_(torch.inf)
        else:
            best[j] = _smallest(best[j], block.T)[0]
        best[i] = _smallest(best[i], block)[0]
    return best


def nearest_among(a: torch.Tensor, b: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each row of `a`'s k smallest squared distances to `b`, and the nearest's index."""
    best = a.new_full((len(a), k), torch.inf)
    nearest = torch.zeros(len(a), dtype=torch.int64, device=a.device)
    for i, j, block in squared_distances(a, b):
        best[i], places = _smallest(best[i], block)
        nearest[i] = torch.where(places[:, 0] < k, nearest[i], places[:, 0] - k + j.start)
    return best, nearest


def _smallest(best: torch.Tensor, block: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.cat([best, block], dim=1).topk(best.shape[1], largest=False)
