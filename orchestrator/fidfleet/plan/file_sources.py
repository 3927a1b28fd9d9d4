"""Tells what kind of thing a user has given as a set of images, and lists the images in it."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from fidfleet.config.specs import FileSpec
from fidfleet.plan.stager import InputStager
from fidfleet_storage.errors import BadInput
from fidfleet_workers.generators import streams
from fidfleet_workers.sources.container import ReadOptions
from fidfleet_workers.sources.index import Entry, ImageIndex, index_array, index_images


def is_live(source: Any) -> bool:
    """Whether a set must be read in the caller's process, because it is not files or one array."""
    return not (isinstance(source, str | os.PathLike) or _is_paths(source) or is_array(source))


def is_array(source: Any) -> bool:
    """Whether a set is one array or tensor, or a list of images that NumPy can stack into one."""
    if isinstance(source, list | tuple):
        shapes = {tuple(getattr(each, "shape", ())) for each in source}
        return len(shapes) == 1 and len(shapes.pop()) in (2, 3)
    return hasattr(source, "__array__") and hasattr(source, "dtype")


def _is_paths(source: Any) -> bool:
    is_list = isinstance(source, list | tuple) and len(source) > 0
    return is_list and all(isinstance(each, str | os.PathLike) for each in source)


def location_of(spec: FileSpec) -> str | None:
    """Return the path or URL of a set, or None if it is a list or is in memory."""
    return os.fspath(spec.source) if isinstance(spec.source, str | os.PathLike) else None


def read_options(spec: FileSpec) -> ReadOptions:
    """Return those of a set's options that say how to read it."""
    return ReadOptions(spec.column, spec.layout, spec.value_range, spec.exclude)


def index_source(spec: FileSpec, stager: InputStager) -> ImageIndex:
    """List all the images of a set that is not live."""
    options = read_options(spec)
    if (location := location_of(spec)) is not None:
        return index_images(location, options, stager.scratch, stager.allowed)
    if _is_paths(values := spec.source):
        return index_images([os.fspath(each) for each in values], options, stager.scratch)
    if is_live(values):
        raise BadInput(
            f"A {type(values).__name__} is not a set of images that can be uploaded or stored. "
            "Give paths or one array, or pass it to fidfleet.score, which reads it in place."
        )
    try:
        is_list = isinstance(values, list | tuple)
        array = np.stack([*map(_as_array, values)]) if is_list else _as_array(values)
    except (ValueError, TypeError, RuntimeError):
        array = np.empty(0, object)
    if array.dtype == object:
        raise BadInput(
            f"A {type(spec.source).__name__} is not a set of images. "
            "Give a path, or one array or tensor of images of equal size."
        )
    return index_array("array", array, options)


def _as_array(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):  # detects a tensor without importing torch
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values
    return np.asarray(values)


def subsample(found: ImageIndex, spec: FileSpec) -> Sequence[Entry]:
    """Return the images to score: all of them, or as many as were asked for."""
    total = len(found.entries)
    if total < 2:
        others = f" ({found.left_out:,} other files were left out)" if found.left_out else ""
        raise BadInput(
            f"{found.label} has {'one image' if total else 'no images'}{others}, and a score "
            "needs at least two. Check the path."
        )
    if spec.count is None:
        return found.entries
    if spec.count > total:
        raise BadInput(
            f"{found.label} has {total:,} images, fewer than the {spec.count:,} asked for."
        )
    return [found.entries[i] for i in streams.subsample(spec.seed, total, spec.count)]
