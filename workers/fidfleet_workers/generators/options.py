"""Divides a generator's options between its load function and its sampling function."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from fidfleet_storage.errors import unknown
from fidfleet_workers.generators.batch import Sampler


def load_options(load: Callable[..., object], options: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the `options` that `load` takes."""
    parameters = inspect.signature(load).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in options.items() if takes_any or name in parameters}


def with_other_options(
    sample: Sampler, load: Callable[..., object], options: Mapping[str, Any], generator: str
) -> Sampler:
    """Pass the `options` that `load` does not take to each call of `sample`.

    It must name each of them, since **keywords could swallow one that is mistyped. `key` is left
    out, because it chooses the weights. `generator` is a name for the error message.
    """
    taken = {*load_options(load, options), "key"}
    if not (rest := {name: value for name, value in options.items() if name not in taken}):
        return sample
    named = _named(sample.forward if isinstance(sample, torch.nn.Module) else sample)[1:]
    for name in rest.keys() - named:
        raise unknown(f"option of {generator}", name, [*_named(load)[2:], *named] or ["(none)"])
    return partial(sample, **rest)


def _named(function: Callable[..., object]) -> list[str]:
    parameters = inspect.signature(function).parameters
    return [name for name, each in parameters.items() if each.kind is not each.VAR_KEYWORD]
