"""A float32 convolution on a GPU's float16 units, which are many times faster.

A float32 number is the sum of two float16 numbers, `high + low`, to 22 of its 24 bits. So a
product is high·high + high·low + low·high, and what is left out is as small as that rounding.
The images are never unfolded: a row of a filter's window is one stretch of channels-last memory.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch.nn import functional

_WEIGHT_BITS = 14  # filters are scaled up to 2¹⁴, or their low halves would underflow


class Tile(NamedTuple):
    """What one block of threads computes. The sizes are powers of two."""

    pixels: int
    channels: int
    extra: int  # further channels, so that 96, 160 or 192 fit exactly
    depth: int  # inputs in each step of the sum
    warps: int
    stages: int


# The fastest on an H100, by a layer's number of output channels.
_TILES = {
    32: Tile(128, 32, 0, 32, 4, 3),
}
_OTHER_LAYERS = Tile(128, 64, 0, 32, 4, 3)
_FIRST_LAYER = Tile(128, 32, 0, 16, 4, 1)


def tile_for(weight: torch.Tensor) -> Tile:
    return _FIRST_LAYER if weight.shape[1] == 3 else _TILES.get(len(weight), _OTHER_LAYERS)


class SplitConvolution:
    """With a bias it applies ReLU. An input past float16's 65,504 gives NaN, and never a number.

    Each output is summed in one fixed order, so it does not depend on the rest of its batch.
    """

    def __init__(
        self, weight: torch.Tensor, bias: torch.Tensor | None, stride: int, padding: list[int]
    ) -> None:
        self._shape, self._stride, self._padding = weight.shape, stride, padding
        self._tile = tile = tile_for(weight)
        rows = weight.permute(0, 2, 3, 1).flatten(2)  # filter, row, and then column by channel
        spare = -len(rows) % (tile.channels + tile.extra)
        rows = functional.pad(rows, (0, -rows.shape[2] % tile.depth, 0, 0, 0, spare))
        exponents = torch.frexp(rows.abs().amax((1, 2))).exponent.clamp(min=-100)
        self._scale = torch.exp2(exponents.double() - _WEIGHT_BITS).float()
        rows = rows / self._scale[:, None, None]
        self._halves = torch.stack([rows.half(), (rows - rows.half()).half()]).contiguous()
        self._floor = -math.inf if bias is None else 0.0
        self._bias = functional.pad(
            weight.new_zeros(len(weight)) if bias is None else bias, (0, spare)
        )

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        (count, inputs, height, width), (channels, _, rows, columns) = x.shape, self._shape
        tile, (above, before) = self._tile, self._padding
        out_height = (height + 2 * above - rows) // self._stride + 1
        out_width = (width + 2 * before - columns) // self._stride + 1
        out, pixels = (
            x.new_empty(count, out_height, out_width, channels),
            count * out_height * out_width,
        )
        blocks = triton.cdiv(pixels, tile.pixels) * triton.cdiv(
            channels, tile.channels + tile.extra
        )
        _convolve[(blocks,)](
            *(x.permute(0, 2, 3, 1).contiguous(), inputs, height, width),
            *(*self._halves, self._scale, self._bias, self._floor),
            *(rows, columns, self._stride, above, before),
            *(out, channels, pixels, out_height, out_width),
            *(tile.pixels, tile.channels, tile.extra, tile.depth),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return out.permute(0, 3, 1, 2)


# Layers of any geometry then share a tile's one compiled kernel.
_GEOMETRY = "height width rows columns stride above before pixels out_height out_width".split()  # noqa: SIM905


@triton.jit(do_not_specialize=_GEOMETRY)  # type: ignore[untyped-decorator]
def _convolve(  # type: ignore[no-untyped-def]
    x, inputs, height, width,
    highs, lows, scale, bias, floor,
    rows, columns, stride, above, before,
    out, channels, pixels, out_height, out_width,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, EXTRA: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(channels, CHANNELS + EXTRA)  # these blocks share their inputs in the cache
    pixel = tl.program_id(0) // across * PIXELS + tl.arange(0, PIXELS)
    first = tl.program_id(0) % across * (CHANNELS + EXTRA)

    # Where each pixel's window starts. Positions along a line count single values.
    read, line = tl.minimum(pixel, pixels - 1), width * inputs
    top = read // out_width % out_height * stride - above
    left = (read % out_width * stride - before) * inputs
    corner = (read // (out_width * out_height) * height + top).to(tl.int64) * line + left

    steps, within = tl.cdiv(columns * inputs, DEPTH), tl.arange(0, DEPTH)
    channel = first + tl.arange(0, CHANNELS)
    filters = channel[None, :] * (rows * steps * DEPTH) + within[:, None]
    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    if EXTRA:
        extra = first + CHANNELS + tl.arange(0, EXTRA)
        extra_filters = extra[None, :] * (rows * steps * DEPTH) + within[:, None]
        extra_total = tl.zeros((PIXELS, EXTRA), tl.float32)

    for step in range(rows * steps):
        row, along = step // steps, step % steps * DEPTH + within
        # Unsigned, a position before the image is a huge one. Past the window, weights are zero.
        inside = ((top + row).to(tl.uint32) < height)[:, None] & (
            (left[:, None] + along[None, :]).to(tl.uint32) < line
        )
        values = tl.load(x + (corner[:, None] + (row * line + along)[None, :]), inside, 0.0)
        high = values.to(tl.float16)
        low = (values - high.to(tl.float32)).to(tl.float16)
        # Tensor cores round toward zero, which would add up. So the long sum is kept outside.
        total += _product(high, low, highs + step * DEPTH, lows + step * DEPTH, filters)
        if EXTRA:
            extra_total += _product(
                high, low, highs + step * DEPTH, lows + step * DEPTH, extra_filters
            )

    _finish(total, scale, bias, floor, out, pixel, pixels, channel, channels)
    if EXTRA:
        _finish(extra_total, scale, bias, floor, out, pixel, pixels, extra, channels)


@triton.jit
def _product(high, low, highs, lows, filters):  # type: ignore[no-untyped-def]
    weight_high, weight_low = tl.load(highs + filters), tl.load(lows + filters)
    return tl.dot(high, weight_high, tl.dot(high, weight_low, tl.dot(low, weight_high)))


@triton.jit
def _finish(total, scale, bias, floor, out, pixel, pixels, channel, channels):  # type: ignore[no-untyped-def]
    total = total * tl.load(scale + channel)[None, :] + tl.load(bias + channel)[None, :]
    total = tl.maximum(total, floor, propagate_nan=tl.PropagateNan.ALL)
    inside = (pixel < pixels)[:, None] & (channel < channels)[None, :]
    tl.store(out + pixel.to(tl.int64)[:, None] * channels + channel[None, :], total, inside)
