"""Reads arrays of images: infers the layout and value range, and makes each row 8-bit RGB."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, Protocol

import numpy as np

from fidfleet_storage.errors import BadInput, unknown
from fidfleet_workers.sources import limits
from fidfleet_workers.sources.container import Contents, Deferred, Member, NoImages, ReadOptions
from fidfleet_workers.sources.value_range import (
    check_mostly_inside,
    infer_range,
    outlier_bounds,
    to_pixels,
    unclear_range,
)

_BLOCK_BYTES = 16 << 20
CHANNELS = (1, 3, 4)


class Rows(Protocol):
    """An array that can be read in slices along its first axis, without loading all of it."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole array."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of its elements."""

    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


class Array:
    """A container whose images are the rows of an array. A member's `position` is its row."""

    def __init__(self, label: str, rows: Rows, options: ReadOptions, chunk_rows: int = 1) -> None:
        """Check the array's layout, type and size, without reading any pixels.

        `chunk_rows` is the number of rows that the file stores together, as in an HDF5 chunk. Reads
        are made in blocks of whole chunks.
        """
        self._label, self._rows, self._options = label, rows, options
        self._layout = infer_layout(label, rows.shape, options.layout)
        if rows.dtype.kind not in "uif":
            raise BadInput(f"{label} holds {rows.dtype}, not numbers. Save the images as uint8.")
        height, width = (rows.shape[self._layout.index(axis)] for axis in "HW")
        limits.check_pixels(f"Each image of {label}", width, height)
        limits.check_count(label, rows.shape[0])
        row_bytes = int(np.prod(rows.shape[1:])) * rows.dtype.itemsize
        limits.check_bytes(label, rows.shape[0] * row_bytes, limits.MAX_UNPACKED_BYTES)
        limits.check_bytes(f"A chunk of {label}", chunk_rows * row_bytes, limits.MAX_BLOCK_BYTES)
        self._block_rows = max(1, _BLOCK_BYTES // (chunk_rows * row_bytes)) * chunk_rows

    def scan(self) -> Contents:
        """List the rows, and infer the value range, or check a range stated for floats."""
        if self._options.value_range is None:
            self._options = replace(self._options, value_range=self._infer_range())
        elif self._rows.dtype.kind == "f":
            self._check_range(self._options.value_range)
        members = [Member(f"[{i}]", i, 0) for i in range(self._rows.shape[0])]
        return Contents(members, 0, replace(self._options, layout=self._layout))

    def read(self, members: Sequence[Member]) -> Iterator[Deferred]:
        """Yield each member's row, to be converted to 8-bit RGB. Members must be in row order."""
        for _, group in groupby(members, lambda member: member.position // self._block_rows):
            wanted = list(group)
            first = wanted[0].position
            block = self._rows[first : wanted[-1].position + 1]
            if len(block) > len(wanted):  # a view of one row would keep all the others in memory
                block = block[[member.position - first for member in wanted]]
            for member, row in zip(wanted, block, strict=True):
                yield Deferred(row.nbytes, partial(self._to_rgb, row, member))

    def _to_rgb(self, image: np.ndarray, member: Member) -> np.ndarray:
        if self._layout == "NHW":
            image = image[:, :, None]
        elif self._layout == "NCHW":
            image = image.transpose(1, 2, 0)
        image = image[:, :, :3]
        low, high = self._options.value_range or (0, 255)
        if image.dtype != np.uint8 or (low, high) != (0, 255):
            self._check_finite(image[None], member.position)
            if image.dtype.kind != "f" and not low <= image.min() <= image.max() <= high:
                raise BadInput(
                    f"{self._label}[{member.position}] holds integers from {image.min()} to "
                    f"{image.max()}, outside the stated {low:g} to {high:g}. Leave the range out."
                )
            image = to_pixels(image, low, high)
        return np.ascontiguousarray(image if image.shape[2] == 3 else image.repeat(3, axis=2))

    def _infer_range(self) -> tuple[float, float]:
        """Infer the value range from the whole array, so that every shard is scaled alike."""
        if self._rows.dtype == np.uint8 or not self._rows.shape[0]:
            return 0, 255
        low, high = np.inf, -np.inf
        for block in self._blocks():
            low, high = min(low, float(block.min())), max(high, float(block.max()))
        if found := infer_range(low, high, is_float=self._rows.dtype.kind == "f"):
            return found
        raise unclear_range(self._label, low, high)

    def _check_range(self, stated: tuple[float, float]) -> None:
        (low, high), below, above, total = outlier_bounds(*stated), 0, 0, 0
        for block in self._blocks():
            below += int(np.count_nonzero(block < low))
            above += int(np.count_nonzero(block > high))
            total += block.size
        check_mostly_inside(self._label, stated, below / max(total, 1), above / max(total, 1))

    def _blocks(self) -> Iterator[np.ndarray]:
        for start in range(0, self._rows.shape[0], self._block_rows):
            block = self._rows[start : start + self._block_rows]
            self._check_finite(block, start)
            yield block

    def _check_finite(self, block: np.ndarray, start: int) -> None:
        finite = np.isfinite(block).all(axis=tuple(range(1, block.ndim)))
        if not finite.all():
            raise BadInput(
                f"{self._label}[{start + finite.argmin()}] has NaN or infinite pixels. "
                "Generate the images again."
            )


def choose_array(label: str, shapes: Mapping[str, tuple[int, ...]], wanted: str | None) -> str:
    """Return the name of the array that holds a file's images, which has 3 or 4 dimensions.

    Args:
        label: The file's full name, for error messages.
        shapes: The shape of every array in the file, by name.
        wanted: The name given with --column, if any.
    """
    candidates = [name for name, shape in shapes.items() if len(shape) in (3, 4)]
    return choose_column(label, list(shapes), candidates, wanted)


def choose_column(
    label: str, present: Sequence[str], candidates: Sequence[str], wanted: str | None
) -> str:
    """Return the name of the column or array to read: `wanted`, or else the only candidate.

    Args:
        label: The file's full name, for error messages.
        present: Every name in the file, listed in the error if none holds images.
        candidates: The names that could hold images.
        wanted: The name given with --column, if any.
    """
    if not candidates:
        raise NoImages(
            f"{label} holds no images, only: {', '.join(present[:12]) or 'nothing'}. Save images "
            "as an array of shape (N, H, W, 3) or as a column of image files, "
            "or statistics as mu and sigma in an npz."
        )
    if wanted is not None and wanted not in candidates:
        raise unknown(f"column of {label}", wanted, candidates)
    if wanted is None and len(candidates) > 1:
        raise BadInput(
            f"{label} holds several sets of images: {', '.join(candidates)}. "
            "Choose one with --column (or --reference-column)."
        )
    return wanted or candidates[0]


def infer_layout(label: str, shape: tuple[int, ...], stated: str | None) -> str:
    """Return the order of an array's axes, NHWC, NCHW or NHW, or refuse if that is not clear."""
    if len(shape) < 3:
        raise NoImages(f"{label} has shape {shape}, and so holds no images. Save (N, H, W, 3).")
    if len(shape) == 3 and not stated and (shape[2] in CHANNELS or shape[0] in (3, 4)):
        raise BadInput(
            f"{label} has shape {shape}, which could be one image. Stack the images into one "
            "array of shape (N, H, W, 3), or for grey images give --layout NHW."
        )
    fits = {
        "NHWC": len(shape) == 4 and shape[3] in CHANNELS,
        "NCHW": len(shape) == 4 and shape[1] in CHANNELS,
        "NHW": len(shape) == 3,
    }
    possible = [name for name, fit in fits.items() if fit and stated in (None, name)]
    if len(possible) > 1:
        raise BadInput(
            f"{label} has shape {shape}, which could be NHWC or NCHW. "
            "Say which with --layout (or --reference-layout)."
        )
    if not possible or 0 in shape[1:]:
        raise BadInput(
            f"{label} has shape {shape}, which is not {stated or 'NHWC, NCHW or NHW'} "
            "with 1, 3 or 4 channels. Save it as (N, H, W, 3)."
        )
    return possible[0]
