"""Weights as training scripts really save them, read without running a pickle."""

import argparse
import datetime
import pathlib
import pickle
import re
import types
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors.torch
import torch

from fidfleet_storage.errors import BadInput, describe, unknown
from fidfleet_workers.checkpoints.choice import current_choice

State = dict[str, torch.Tensor]
Model = TypeVar("Model", bound=torch.nn.Module)

_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:module|_orig_mod)\.")
_AVERAGE = re.compile(r"(?<![a-z])ema(?![a-z])|shadow_params", re.IGNORECASE)


def load_weights(model: Model, checkpoint: str | Path, key: str | None = None) -> Model:
    """Fill `model` from a checkpoint, wherever in it the weights are, and return it in eval mode.

    Where a file holds several sets of weights that fit, `key` must name one.
    """
    own = model.state_dict(keep_vars=True)
    ties = defaultdict(list)  # safetensors keeps a shared tensor under only one of its names
    for name, tensor in own.items():
        ties[id(tensor)].append(name)
    alone = [_WRAPPERS.sub("", names[0]) for names in ties.values() if len(names) == 1]
    needed = [name for name in alone if not name.endswith("num_batches_tracked")]
    state = find_state(Path(checkpoint), needed or [*own][:1], key, own)
    for names in ties.values():
        saved = [state.pop(bare) for name in names if (bare := _WRAPPERS.sub("", name)) in state]
        state |= dict.fromkeys(names, saved[0]) if saved else {}
    return fill_model(model, state, Path(checkpoint))


def fill_model(model: Model, state: State, checkpoint: Path) -> Model:
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise BadInput(
            f"{checkpoint.name} does not fit {type(model).__name__} ({describe(error)}). "
            "Check that it was saved from this architecture."
        ) from error
    return model.eval()


def find_state(
    checkpoint: Path, needed: Collection[str], key: str | None, optional: Iterable[str] = ()
) -> State:
    """The one group of tensors in the file that has all the `needed` names."""
    choice = current_choice()
    if key is None and choice.key is not None:
        key, choice.used = choice.key, True
    expected = {*needed, *(_WRAPPERS.sub("", name) for name in optional)}
    tensors = dict(_flatten(read_checkpoint(checkpoint), ""))
    first = next(iter(needed))
    prefixes = [name.removesuffix(first) for name in tensors if f".{name}".endswith(f".{first}")]
    groups = {
        prefix.rstrip(".") or "root": prefix
        for prefix in prefixes
        if all(prefix + name in tensors for name in needed)
    }
    if not groups:
        lacking = next(name for name in needed if "".join(prefixes[:1]) + name not in tensors)
        raise BadInput(
            f"{checkpoint.name} does not hold the expected weights, such as {lacking}. "
            f"It has: {', '.join(list(tensors)[:5]) or 'no tensors'}. Is it the right file?"
        )
    if key is None:
        # An average that is saved under other names is still a choice that the user must make.
        others = tensors.keys() - {prefix + name for prefix in prefixes for name in expected}
        averages = {
            n.partition(".")[0] for n in others if _AVERAGE.search(n) and tensors[n].numel() > 1
        }
        unusable = [] if any(_AVERAGE.search(group) for group in groups) else sorted(averages)
        if len(groups) + len(unusable) > 1:
            choices = [*groups, *(f"{name} (not a state dict)" for name in unusable)]
            raise BadInput(
                f"{checkpoint.name} holds several sets of weights: {', '.join(choices)}. "
                "Choose one with --option key=NAME."
            )
        key = next(iter(groups))
    if (key := str(key)) not in groups:  # --option key=1 gives a number
        raise unknown(f"key of {checkpoint.name}", key, groups)
    own = {name.partition(".")[0] for name in expected}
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
    if path.is_dir():
        files = ", ".join(sorted(each.name for each in path.iterdir())[:8])
        raise BadInput(
            f"{path.name} is a folder. Give the file in it that has the weights: {files}."
        )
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
            "be cut off, still being written, TorchScript, or saved with a pickle_protocol above "
            "2. Give a whole torch.save or safetensors file of the weights."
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
    """Plain data that scripts save beside their weights, such as arguments, logs and paths."""
    paths = {"PosixPath": pathlib.PurePosixPath, "WindowsPath": pathlib.PureWindowsPath}
    paths |= {kind.__name__: kind for kind in paths.values()}
    rebuilders = np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]
    return [
        *(argparse.Namespace, types.SimpleNamespace, torch.torch_version.TorchVersion),
        *(datetime.datetime, datetime.date, datetime.timedelta, datetime.timezone),
        *(dict, list, int, float, range, frozenset),
        # Torch fills only plain containers, so these two come back as such.
        (lambda factory=None: {}, "collections.defaultdict"),
        (lambda items=(), limit=None: list(items), "collections.deque"),
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + "efdU"},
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
