"""Finds the images in whatever a dataset, a loader or an iterator yields."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from PIL import Image

from fidfleet_storage.errors import BadInput
from fidfleet_workers.sources import decode, limits, names
from fidfleet_workers.sources.arrays import CHANNELS, choose_column, infer_layout
from fidfleet_workers.sources.container import ImageFile, ReadOptions, reading, refuse_option

Holds = Literal["one image", "a batch", "either"]
"""What an item is known to hold. That decides whether three axes are an image or a grey batch."""

_IMAGE_KEYS = ("image", "images", "img", "jpg", "jpeg", "png", "webp")
_LABEL_KEYS = ("label", "labels", "cls", "class")


class Images(NamedTuple):
    """Consecutive images of one size and type, before any scaling to 8 bits.

    Attributes:
        values: Of shape (N, 1 or 3, H, W), on whichever device they were given.
        labels: Each image's label, or None where it came without one.
        stats: What was dropped in converting image files to RGB.
    """

    values: torch.Tensor
    labels: list[int | str | None]
    stats: decode.DecodeStats


@dataclass(frozen=True)
class ItemReader:
    """Converts items to `Images`. It can be pickled, to run in a `DataLoader`'s workers.

    An item is a tensor, an array, a PIL image, a file's bytes or path, or a list of those. Or it is
    a tuple or dict with those in one field, and perhaps labels in another.

    Attributes:
        label: The set's name in messages.
        options: The user's choice of field (`column`) and of axes (`layout`).
    """

    label: str
    options: ReadOptions

    def read(self, items: Sequence[object], holds: Holds) -> list[Images]:
        """Return the images in `items`, in order, with neighbours of one shape stacked together."""
        found = (images for item in items for images in self._in_item(item, holds))
        runs = groupby(found, lambda i: (i.values.shape[1:], i.values.dtype, i.values.device))
        return [_stacked(list(run)) for _, run in runs]

    def _in_item(self, item: Any, holds: Holds) -> Iterator[Images]:
        if holds != "one image" and isinstance(item, list) and self.are_samples(item, holds):
            for each in item:
                yield from self._in_item(each, "one image")
            return
        if (fields := _fields(item)) is None:
            refuse_option(self.label, "column", self.options.column, "has only images")
            yield self._convert(item, holds)
            return
        chosen = fields.pop(self._image_field(fields, holds))
        if holds != "one image" and isinstance(chosen, list | tuple):
            parts = [self._convert(each, "one image") for each in chosen]
        else:
            parts = [self._convert(chosen, holds)]
        labels = iter(_labels(fields, sum(len(part.values) for part in parts)))
        for part in parts:
            yield part._replace(labels=[next(labels) for _ in part.labels])

    def are_samples(self, members: list[object], holds: Holds = "either") -> bool:
        """Whether each member of a list is one sample, as opposed to a batch or a field of one."""
        may_be_grey_batch = holds == "a batch" or self.options.layout == "NHW"
        is_image = _is_image_file if may_be_grey_batch else _is_one_image

        def is_sample(member: object) -> bool:
            fields = _fields(member)
            found = [is_image(field) for field in (fields or {"": member}).values()]
            if self.options.column:  # which says that a sample has fields
                return bool(fields) and any(found)
            return any(found) and not (isinstance(member, list) and all(found))

        return all(map(is_sample, members))

    def _image_field(self, fields: Mapping[str, object], holds: Holds) -> str:
        axes = 2 if holds == "one image" else 3

        def first(value: Any) -> Any:
            return value[0] if isinstance(value, list | tuple) and value else value

        possible = [
            name
            for name, value in fields.items()
            if _is_one_image(first(value)) or getattr(value, "ndim", 0) >= axes
        ]
        if not possible:
            raise self._no_images(f"the fields {', '.join(fields) or '(none)'}")
        # Beside a colour image, a path or another array is most likely its name or an embedding.
        colour = [name for name in possible if _is_colour(first(fields[name]))]
        likely = [
            name for name in possible if name in colour or _may_be_meant(name, first(fields[name]))
        ]
        candidates = likely if colour and not self.options.column else possible
        return choose_column(self.label, list(fields), candidates, self.options.column)

    def _convert(self, value: Any, holds: Holds) -> Images:
        stats = decode.DecodeStats()
        if _is_image_file(value):
            pixels, stats = self._decode(value)
            values = _as_tensor(np.atleast_3d(pixels)[None]).permute(0, 3, 1, 2)
        elif hasattr(value, "shape"):
            values = self._to_nchw(value, holds)
        else:
            raise self._no_images(f"a {type(value).__name__}")
        limits.check_pixels(f"An image of {self.label}", values.shape[3], values.shape[2])
        return Images(values, [None] * len(values), stats)

    def _to_nchw(self, array: Any, holds: Holds) -> torch.Tensor:
        try:
            values = _as_tensor(array)
            if values.dtype == torch.bool or values.is_complex():
                raise TypeError
        except TypeError:
            raise self._no_images(f"an array of {getattr(array, 'dtype', 'objects')}") from None
        layout, shape = self.options.layout, tuple(values.shape)
        if holds == "one image" or (
            holds == "either" and layout != "NHW" and _is_one_image(values)
        ):
            values = values[None]
        if values.ndim == 3 and holds != "either":
            layout = layout or "NHW"
        if values.ndim not in (3, 4):
            raise self._no_images(f"an array of shape {shape}")
        match infer_layout(f"A batch of {self.label}", tuple(values.shape), layout):
            case "NHW":
                return values[:, None]
            case "NHWC":
                values = values.permute(0, 3, 1, 2)
        return values[:, :3]

    def _decode(self, value: Any) -> tuple[np.ndarray, decode.DecodeStats]:
        """Return the pixels of a PIL image, or of a file that is given by its bytes or its path."""
        if isinstance(value, Image.Image):
            with reading(f"an image of {self.label}"):
                stats = decode.DecodeStats(transparent=decode.is_transparent(value))
                is_deep = value.mode.startswith(("I", "F"))  # its range is then inferred
                return np.asarray(value if is_deep else value.convert("RGB")), stats
        if isinstance(value, Mapping):  # as Hugging Face gives an image that it has not decoded
            value = value["bytes"] or value["path"]
        name = f"an image of {self.label}" if isinstance(value, bytes) else os.fspath(value)
        with reading(name), decode.pillow_settings():
            file = ImageFile(name, value if isinstance(value, bytes) else Path(value).read_bytes())
            image = decode.open_image(file)
            if image.mode.startswith(("I", "F")):
                return self._decode(image)
            rgb, stats = decode.to_rgb(file, image, None)
        return np.asarray(rgb), stats

    def _no_images(self, found: str) -> BadInput:
        return BadInput(
            f"{self.label} gave {found}, where images were expected. Give tensors or arrays of "
            "shape (N, 3, H, W), or PIL images, alone or in a tuple or dict."
        )


def _fields(item: object) -> dict[str, Any] | None:
    """Return the fields of a dict, tuple or list by name or position, or None for anything else."""
    if isinstance(item, Mapping) and not _is_image_file(item):
        return {str(name): value for name, value in item.items()}
    return {str(i): v for i, v in enumerate(item)} if isinstance(item, list | tuple) else None


def _is_image_file(value: object) -> bool:
    if isinstance(value, str | os.PathLike):
        return names.role(Path(value).name) is names.Role.IMAGE
    if isinstance(value, Mapping):
        return value.keys() == {"bytes", "path"}
    return isinstance(value, Image.Image | bytes)


def _has_channels(value: Any) -> bool:
    """Whether a value can hardly be anything but one image or a batch of them."""
    if hasattr(value, "shape"):
        shape = tuple(value.shape)
        return len(shape) in (3, 4) and (shape[-3] in CHANNELS or shape[-1] in CHANNELS)
    return isinstance(value, Image.Image | Mapping) and _is_image_file(value)


def _is_colour(value: Any) -> bool:
    if hasattr(value, "shape"):
        return _has_channels(value) and 3 in (value.shape[-3], value.shape[-1])
    return _has_channels(value) and getattr(value, "mode", "RGB").startswith("RGB")


def _may_be_meant(name: str, value: Any) -> bool:
    """Whether a field could be the image, even though another field has one in colour."""
    return _has_channels(value) or name.lower() in _IMAGE_KEYS


def _is_one_image(value: Any) -> bool:
    return _is_image_file(value) or (_has_channels(value) and len(value.shape) == 3)


def _as_tensor(array: Any) -> torch.Tensor:
    if not isinstance(array, torch.Tensor):
        array = np.asarray(array)
        array = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    tensor: torch.Tensor = array.detach().as_subclass(torch.Tensor)
    return tensor.long() if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64) else tensor


def _labels(fields: Mapping[str, Any], count: int) -> list[int | str | None]:
    """Return the labels in the fields beside `count` images, or None for each if there are none."""
    for value in (fields[name] for name in (*_LABEL_KEYS, "1") if name in fields):
        if getattr(value, "ndim", 0) <= 1 and getattr(value, "is_cpu", True):
            listed = value.tolist() if hasattr(value, "tolist") else value
            labels = list(listed) if isinstance(listed, list | tuple) else [listed]
            if len(labels) == count and all(isinstance(each, int | str) for each in labels):
                return labels
    return [None] * count


def _stacked(run: Sequence[Images]) -> Images:
    stats = decode.DecodeStats()
    for each in run:
        stats += each.stats
    values = run[0].values if len(run) == 1 else torch.cat([each.values for each in run])
    return Images(values, [label for each in run for label in each.labels], stats)
