"""Convolution with fewer multiplications, by the method of Toom, Cook and Winograd.

A convolution is a product of polynomials, and so is fixed by its values at enough points. The image
is cut into tiles. Each tile and the kernel are transformed to those values, the two are multiplied
point by point, and the products are transformed back. Only the middle step mixes channels, so it is
most of the work, and it has 4 to 6 times fewer multiplications than the direct method.

Everything is float32. The result differs from a direct convolution by rounding alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

_TILE = 4
# Points of similar size keep the rounding error small. None stands for infinity.
_POINTS: dict[int, Sequence[float | None]] = {
    3: (0, 0.625, -0.625, 1.5, -1.5, None),
    5: (0, 1, -1, 0.5, -0.5, 2, -2, None),
}
_VALUES_AT_ONCE = 1 << 19  # the transformed tiles of one step should stay in the cache


@dataclass(frozen=True)
class _Axis:
    """The transforms along one axis, for tiles of `window` inputs that give `tile` outputs.

    Attributes:
        inputs: Of shape (points, window).
        kernel: Of shape (points, kernel size).
        outputs: Of shape (points, tile).
        size: The number of outputs along the whole axis.
        padding: The zeros to add before and after the input, so that whole tiles cover it.
    """

    inputs: np.ndarray
    kernel: np.ndarray
    outputs: np.ndarray
    size: int
    padding: tuple[int, int]


class WinogradConvolution:
    """A convolution of stride 1, with bias and ReLU, for channels-last inputs of one size.

    Args:
        weight: Of shape (out, in, height, width).
        bias: Of shape (out,).
        padding: The zeros around the input, along each axis.
        size: The input's height and width.
    """

    def __init__(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor,
        padding: Sequence[int],
        size: Sequence[int],
    ) -> None:
        self._axes = rows, columns = tuple(map(_axis, weight.shape[2:], padding, size))
        self._forward = torch.from_numpy(np.kron(rows.inputs, columns.inputs)).float()
        self._back = torch.from_numpy(np.kron(rows.outputs, columns.outputs).T.copy()).float()
        transform = torch.from_numpy(np.kron(rows.kernel, columns.kernel))
        taps = weight.permute(2, 3, 1, 0).flatten(0, 1).double()
        self._weight = torch.tensordot(transform, taps, 1).float()  # point, in, out
        self._bias = bias

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        rows, columns = self._axes
        x = x.permute(0, 2, 3, 1)
        if any(padding := (0, 0, *columns.padding, *rows.padding)):
            x = functional.pad(x, padding)
        for dimension, axis in enumerate(self._axes, start=1):
            x = x.unfold(dimension, axis.inputs.shape[1], axis.outputs.shape[1])
        tiles = x.permute(4, 5, 0, 1, 2, 3)  # row, column, image, tile row, tile column, channel
        count, down, across = tiles.shape[2:5]
        height, width, channels = rows.outputs.shape[1], columns.outputs.shape[1], len(self._bias)
        result = x.new_empty(count, down * height, across * width, channels)
        places = result.view(count, down, height, across, width, channels).permute(2, 4, 0, 1, 3, 5)
        step = max(1, _VALUES_AT_ONCE // (count * across * len(self._forward) * channels))
        for some, place in zip(tiles.split(step, dim=3), places.split(step, dim=3), strict=True):
            torch.add(self._convolve(some).view(place.shape), self._bias, out=place).relu_()
        return result[:, : rows.size, : columns.size].permute(0, 3, 1, 2)

    def _convolve(self, tiles: torch.Tensor) -> torch.Tensor:
        points, window = self._forward.shape
        values = (self._forward @ tiles.reshape(window, -1)).view(points, -1, tiles.shape[-1])
        return self._back @ torch.bmm(values, self._weight).view(points, -1)


def _axis(kernel: int, padding: int, length: int) -> _Axis:
    """Choose the tiles and points for one axis of `length` inputs, and derive the transforms."""
    size = length + 2 * padding - kernel + 1
    if kernel in _POINTS or kernel == 1:
        tile, points = (_TILE, _POINTS[kernel]) if kernel > 1 else (1, [1])
        window, first, zeros = tile + kernel - 1, 0, (padding, padding + -size % tile)
        of_kernel, of_outputs = _powers(points, kernel), _powers(points, tile)
    else:
        # So many real points would lose precision. The whole axis is one tile, and the points are
        # roots of unity, as in a Fourier transform. What wraps around falls on the padding.
        window, first, zeros = length, padding, (0, 0)
        of_kernel, of_outputs = (_waves(length + padding, each) for each in (kernel, size))
    # Solve for the input transform, such that output i takes input i + j times kernel entry j.
    i, j = np.indices((of_outputs.shape[1], kernel)).reshape(2, -1)
    wanted = (i + j)[:, None] == first + np.arange(window)
    of_inputs = np.linalg.lstsq((of_outputs[:, i] * of_kernel[:, j]).T, wanted.astype(float))[0]
    return _Axis(of_inputs, of_kernel, of_outputs, size, zeros)


def _powers(points: Sequence[float | None], terms: int) -> np.ndarray:
    """The matrix that evaluates a polynomial at `points`. At infinity that is its last term."""
    last = np.eye(terms)[-1]
    return np.array([last if x is None else float(x) ** np.arange(terms) for x in points])


def _waves(period: int, terms: int) -> np.ndarray:
    """Like `_powers`, at the roots of unity. A complex product takes three real ones."""
    rows = []
    for frequency in range(period // 2 + 1):
        angles = 2 * np.pi * frequency / period * np.arange(terms)
        phases = [0] if 2 * frequency % period == 0 else np.arange(3) * np.pi / 3
        rows += [np.cos(angles + phase) for phase in phases]
    return np.array(rows)
