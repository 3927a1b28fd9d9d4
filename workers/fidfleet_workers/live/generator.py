"""A generator that is a function in this process, such as one that calls a model in training."""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from fidfleet_workers.generators.batch import Batch, Sampler
from fidfleet_workers.generators.libraries import is_library
from fidfleet_workers.generators.loading import LoadedGenerator, reported_as_bad_input
from fidfleet_workers.runtime.torch_settings import TorchSettings

_METHODS = FunctionType, staticmethod, classmethod
_MAX_DEPTH = 6  # steps from the function to a model, as in self.trainer.callbacks[0].ema
_MAX_ITEMS = 100  # a longer list or dict holds data, not models
_ADVICE = "that it takes a fidfleet.Batch, as `lambda batch: model(batch.noise(512))` does"


def name_of(function: object) -> str:
    """Name a function in results and messages. No generator of another kind has such a name."""
    function = getattr(function, "func", function)  # unwraps functools.partial
    return f"{getattr(function, '__name__', type(function).__name__)} in memory"


class LiveGenerator:
    """A function from a `Batch` to images, with the torch modules that it refers to.

    Attributes:
        device: Where those modules' weights are, if all are on one device.
    """

    def __init__(self, function: Sampler) -> None:
        self._function, self._modules = function, _modules_reached_from(function)
        weights = (w for each in self._modules for w in each.parameters(recurse=False))
        places = {weight.device for weight in weights if not weight.is_meta}
        self.device = places.pop() if len(places) == 1 else None

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Put the modules in eval mode for the block, and then give each its own mode back.

        In train mode, dropout would change the samples, and sampling would change the running
        statistics of batch norm.
        """
        # A frozen TorchScript module has no mode.
        modes = [
            (module, module.training) for module in self._modules if hasattr(module, "training")
        ]
        try:
            for module, _ in modes:
                module.training = False
            yield
        finally:
            for module, training in modes:
                module.training = training

    def loaded(self, device: torch.device, prompts: list[str] | None) -> LoadedGenerator:
        """Prepare it for `Sampling`, to run under the caller's present autocast and switches."""
        kind = device.type
        dtype, enabled = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

        def sample(batch: Batch) -> torch.Tensor:
            # Cached copies of weights, made without gradients, would be reused by later training.
            with (
                reported_as_bad_input(f"The generator {name_of(self._function)}", _ADVICE),
                torch.autocast(kind, dtype, enabled, cache_enabled=False),
            ):
                return self._function(batch)

        return LoadedGenerator(sample, prompts, lambda: None, TorchSettings(inherit=True), ())


def _modules_reached_from(function: object) -> list[nn.Module]:
    """Find the modules that a function can call, through its variables and their attributes."""
    seen: dict[int, object] = {}
    level = [function]
    for _ in range(_MAX_DEPTH + 1):
        new = {id(each): each for each in level if id(each) not in seen}
        seen |= new
        level = [inner for each in new.values() for inner in _references(each)]
    found: list[Any] = list(filter(_is_module, seen.values()))
    return list({id(inner): inner for each in found for inner in each.modules()}.values())


@functools.cache
def _is_users(module: str) -> bool:
    """Whether a module is the user's own code, which includes a script and a notebook."""
    file = getattr(sys.modules.get(module), "__file__", None)
    return not is_library(Path(file)) if file else module not in sys.builtin_module_names


def _is_module(value: object) -> bool:
    return issubclass(type(value), nn.Module)  # `isinstance` would run the code of lazy proxies


def _references(value: Any) -> Iterator[object]:
    kind = type(value)
    if kind is FunctionType:
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # a variable that has no value yet
                yield cell.cell_contents
        yield from chain(value.__defaults__ or (), (value.__kwdefaults__ or {}).values())
        names = set(_names_in(value.__code__))
        for found in map(value.__globals__.get, names):
            yield found
            if type(found) is ModuleType:  # as in `import models`, and then `models.ema(z)`
                yield from map(vars(found).get, names)
    elif kind is MethodType:
        yield from (value.__self__, value.__func__)
    elif kind is functools.partial:
        yield from (value.func, *value.args, *value.keywords.values())
    elif issubclass(kind, dict | list | tuple):
        if len(value) <= _MAX_ITEMS:
            yield from list(dict.values(value) if issubclass(kind, dict) else value)
    elif not issubclass(kind, type | ModuleType | torch.Tensor):
        if _is_users(kind.__module__):  # its methods may use a model that is a global variable
            members = (
                member
                for base in kind.__mro__
                if _is_users(base.__module__)
                for member in vars(base).values()
            )
            yield from (getattr(m, "__func__", m) for m in members if type(m) in _METHODS)
        with suppress(AttributeError):
            yield from list(object.__getattribute__(value, "__dict__").values())


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):  # a nested function or a comprehension
            yield from _names_in(inner)
