"""Matches an EMA that is not a whole state dict to the parameters of a model."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import groupby

import torch

from fidfleet_workers.checkpoints.layout import Layout

Saved = Mapping[str, torch.Tensor]
Match = dict[str, str]
"""For some of the model's names, the name of the saved tensor."""

_DOTLESS_WRAPPERS = re.compile("_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module")


class Matcher:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def match(self, saved: Saved, of_submodule: bool) -> Match | None:
        """The one way to give every saved tensor a place in the model, if there is just one.

        With `of_submodule`, the saved names may be those of a part of the model.
        """
        attempts = [self._by_position(saved), self._by_name(saved, [""]), self._by_ending(saved)]
        if of_submodule:
            attempts.append(self._by_name(saved, self._spellings))
        for attempt in attempts:
            found = [match for match in attempt if self._is_sound(match, saved)]
            if found:
                return found[0] if all(match == found[0] for match in found) else None
        return None

    def _is_sound(self, match: Match, saved: Saved) -> bool:
        fits = all(self.layout.fits(name, saved[source]) for name, source in match.items())
        return fits and self.layout.covers_whole_layers(match)

    def _by_position(self, saved: Saved) -> Iterator[Match]:
        """A list in the order of `model.parameters()`, as `shadow_params` is."""
        sources = [str(index) for index in range(len(saved))]
        if not all(source in saved for source in sources):
            return
        for names in (self.layout.parameters, self.layout.trainable):
            if len(names) == len(sources):
                match = dict(zip(names, sources, strict=True))
                if self._is_sound(match, saved):
                    yield match
                    return
        for names in self._layers_that_fit([saved[source] for source in sources]):
            yield dict(zip(names, sources, strict=True))

    def _layers_that_fit(self, tensors: list[torch.Tensor]) -> list[list[str]]:
        """Up to two ways of leaving out whole layers, as frozen, so that the rest are `tensors`."""
        ways: dict[int, list[list[str]]] = {0: [[]]}  # by the number of tensors that they explain
        for _, group in groupby(self.layout.parameters, lambda name: name.rpartition(".")[0]):
            layer = list(group)
            for start, earlier in list(ways.items()):
                end = start + len(layer)
                if end <= len(tensors) and all(map(self.layout.fits, layer, tensors[start:end])):
                    ways[end] = [*ways.get(end, []), *(way + layer for way in earlier)][:2]
        return ways.get(len(tensors), [])

    def _by_name(self, saved: Saved, submodules: Iterable[str]) -> Iterator[Match]:
        for submodule in submodules:
            spellings = self._spellings[submodule]
            match = {}
            for source in saved:
                if (name := spellings.get(_DOTLESS_WRAPPERS.sub("", source))) is None:
                    break
                match[name] = source
            else:
                yield match

    def _by_ending(self, saved: Saved) -> Iterator[Match]:
        """Dotless names from a wrapper around the model, such as `diffusion_modelconvweight`."""
        names = self.layout.trainable or self.layout.parameters
        if not names or any("." in source for source in saved):
            return
        ending = max(names, key=len).replace(".", "")
        for stem in [source.removesuffix(ending) for source in saved if source.endswith(ending)][
            :9
        ]:
            inside = {n.removeprefix(stem): t for n, t in saved.items() if n.startswith(stem)}
            for match in self._by_name(inside, [""]):
                yield {name: stem + source for name, source in match.items()}

    @cached_property
    def _spellings(self) -> dict[str, dict[str, str]]:
        """For the model ("") and each submodule, its own names with and without dots."""
        dotted: dict[str, dict[str, str]] = defaultdict(dict, {"": {}})
        for name, first in self.layout.first_name.items():
            parts = name.split(".")
            for cut in range(len(parts)):
                dotted[".".join(parts[:cut])][".".join(parts[cut:])] = first
        return {submodule: _dotless(names) | names for submodule, names in dotted.items()}


def _dotless(names: dict[str, str]) -> dict[str, str]:
    """Leaves out names that are the same without their dots, such as a.1.1 and a.11."""
    counts = Counter(name.replace(".", "") for name in names)
    return {short: own for n, own in names.items() if counts[short := n.replace(".", "")] == 1}
