"""Weights as training scripts really save them, read without running a pickle."""

import argparse
import pathlib
import pickle
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors.torch
import torch

from fidfleet_storage.errors import BadInput, describe, unknown

State = dict[str, torch.Tensor]
Model = TypeVar("Model", bound=torch.nn.Module)

_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:module|_orig_mod)\.")
_AVERAGE = re.compile(r"(?<![a-z])ema(?![a-z])|shadow_params", re.IGNORECASE)


def load_weights(model: Model, checkpoint: Path, key: str | None = None) -> Model:
    """Fill `model` from a checkpoint, wherever in it the weights are, and return it in eval mode.

    Where a file holds several sets of weights that fit, `key` must name one.
    """
    names = {_WRAPPERS.sub("", name): name for name in model.state_dict()}
    needed = [name for name in names if not name.endswith("num_batches_tracked")]
    state = find_state(checkpoint, needed, key)
    return fill_model(model, {names.get(name, name): t for name, t in state.items()}, checkpoint)


def fill_model(model: Model, state: State, checkpoint: Path) -> Model:
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise BadInput(
            f"{checkpoint.name} does not fit {type(model).__name__} ({describe(error)}). "
            "Check that it was saved from this architecture."
        ) from error
    return model.eval()


def find_state(checkpoint: Path, needed: Collection[str], key: str | None = None) -> State:
    """The one group of tensors in the file that has all the `needed` names."""
    tensors = dict(_flatten(read_checkpoint(checkpoint), ""))
    first = next(iter(needed))
    prefixes = [name.removesuffix(first) for name in tensors if f".{name}".endswith(f".{first}")]
    groups = {
        prefix.rstrip(".") or "root": prefix
        for prefix in prefixes
        if all(prefix + name in tensors for name in needed)
    }
    if not groups:
        raise BadInput(
            f"{checkpoint.name} does not hold the expected weights, such as {first}. "
            f"It has: {', '.join(list(tensors)[:5]) or 'no tensors'}. Is it the right file?"
        )
    if key is None:
        # An average that is saved under other names is still a choice that the user must make.
        averages = {name.partition(".")[0] for name in tensors if _AVERAGE.search(name)}
        unusable = [] if any(_AVERAGE.search(group) for group in groups) else sorted(averages)
        if len(groups) + len(unusable) > 1 and (len(groups) > 1 or not _AVERAGE.search(first)):
            choices = [*groups, *(f"{name} (not a state dict)" for name in unusable)]
            raise BadInput(
                f"{checkpoint.name} holds several sets of weights: {', '.join(choices)}. "
                "Choose one with --option key=NAME."
            )
        key = next(iter(groups))
    if key not in groups:
        raise unknown(f"key of {checkpoint.name}", key, groups)
    own = {name.partition(".")[0] for name in needed}
    inside = {
        n.removeprefix(groups[key]): t for n, t in tensors.items() if n.startswith(groups[key])
    }
    return {
        name: tensor
        for name, tensor in inside.items()
        if name.partition(".")[0] in own or not (tensor.ndim == 0 or key == "root")
    }


def read_checkpoint(path: Path) -> object:
    """A safetensors or torch file, told apart by content."""
    try:
        with path.open("rb") as file:
            if file.read(9)[8:] == b"{":
                return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_harmless_globals()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:
        needs = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and needs:
            raise BadInput(
                f"{path.name} is a pickle that needs {needs[1]}, and loading it could run any "
                "code. Save the state_dict alone; or, if you trust the file, load it yourself in "
                "a generator function and pass --generator MODULE:FUNCTION."
            ) from error
        raise BadInput(
            f"{path.name} is not a checkpoint that can be read ({type(error).__name__}). It may "
            "be cut off or still being written. Give a whole torch.save or safetensors file."
        ) from error


def _flatten(value: object, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield _WRAPPERS.sub("", path).rstrip("."), value.detach()
    elif isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _flatten(inner, f"{path}{name}.")
    elif isinstance(value, list | tuple):
        for index, inner in enumerate(value):
            yield from _flatten(inner, f"{path}{index}.")


def _harmless_globals() -> list[Any]:
    """Plain data that scripts save beside their weights: arguments, paths and NumPy values."""
    paths = {"PosixPath": pathlib.PurePosixPath, "WindowsPath": pathlib.PureWindowsPath}
    paths |= {kind.__name__: kind for kind in paths.values()}
    rebuilders = np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]
    return [
        argparse.Namespace,
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + "efd"},
        *(
            (kind, f"{m}.{name}")
            for name, kind in paths.items()
            for m in ("pathlib", "pathlib._local")
        ),
        *(
            (function, f"numpy.{core}.multiarray.{getattr(function, '__name__', '')}")
            for function in rebuilders
            for core in ("core", "_core")
        ),
    ]
