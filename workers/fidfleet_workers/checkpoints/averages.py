"""Maps saved parameters that are not a whole state dict, usually an EMA, to a model's names."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import groupby

import torch

from fidfleet_workers.checkpoints.layout import Layout

SavedTensors = Mapping[str, torch.Tensor]
NameMap = dict[str, str]
"""Maps some or all of the model's canonical names to the names of saved tensors."""

_DOTLESS_WRAPPERS = re.compile("_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module")


class ParameterMatcher:
    """Matches saved tensors to a model's parameters, by list position, name or name suffix."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def match(self, saved: SavedTensors, of_submodule: bool) -> NameMap | None:
        """Map the model's names to the saved tensors, or return None if that fails or is ambiguous.

        Args:
            saved: The tensors to match, named relative to the prefix that they share.
            of_submodule: Whether the names may also be relative to one of the model's submodules.
        """
        attempts = [self._by_position(saved), self._by_name(saved, [""]), self._by_suffix(saved)]
        if of_submodule:
            attempts.append(self._by_name(saved, self._aliases))
        for attempt in attempts:
            found = [match for match in attempt if self._is_valid(match, saved)]
            if found:
                return found[0] if all(match == found[0] for match in found) else None
        return None

    def _is_valid(self, match: NameMap, saved: SavedTensors) -> bool:
        fits = all(self.layout.fits(name, saved[source]) for name, source in match.items())
        return fits and self.layout.covers_whole_layers(match)

    def _by_position(self, saved: SavedTensors) -> Iterator[NameMap]:
        """Match a list that is in the order of `model.parameters()`, as `shadow_params` is."""
        sources = [str(index) for index in range(len(saved))]
        if not all(source in saved for source in sources):
            return
        for names in (self.layout.parameters, self.layout.trainable):
            if len(names) == len(sources):
                match = dict(zip(names, sources, strict=True))
                if self._is_valid(match, saved):
                    yield match
                    return
        for names in self._layers_that_fit([saved[source] for source in sources]):
            yield dict(zip(names, sources, strict=True))

    def _layers_that_fit(self, tensors: list[torch.Tensor]) -> list[list[str]]:
        """Find lists of parameters with the shapes of `tensors`, skipping whole layers as frozen.

        At most two lists are returned, which is enough to show that a match is ambiguous.
        """
        options: dict[int, list[list[str]]] = {0: [[]]}  # keyed by the number of tensors matched
        for _, group in groupby(self.layout.parameters, lambda name: name.rpartition(".")[0]):
            layer = list(group)
            for start, earlier in list(options.items()):
                end = start + len(layer)
                if end <= len(tensors) and all(map(self.layout.fits, layer, tensors[start:end])):
                    extended = [option + layer for option in earlier]
                    options[end] = (options.get(end, []) + extended)[:2]
        return options.get(len(tensors), [])

    def _by_name(self, saved: SavedTensors, submodules: Iterable[str]) -> Iterator[NameMap]:
        for submodule in submodules:
            aliases = self._aliases[submodule]
            match = {}
            for source in saved:
                if (name := aliases.get(_DOTLESS_WRAPPERS.sub("", source))) is None:
                    break
                match[name] = source
            else:
                yield match

    def _by_suffix(self, saved: SavedTensors) -> Iterator[NameMap]:
        """Match dotless names saved from a wrapper of the model: `diffusion_modelconvweight`."""
        names = self.layout.trainable or self.layout.parameters
        if not names or any("." in source for source in saved):
            return
        suffix = max(names, key=len).replace(".", "")
        prefixes = [source.removesuffix(suffix) for source in saved if source.endswith(suffix)]
        for prefix in prefixes[:9]:
            inside = {n.removeprefix(prefix): t for n, t in saved.items() if n.startswith(prefix)}
            for match in self._by_name(inside, [""]):
                yield {name: prefix + source for name, source in match.items()}

    @cached_property
    def _aliases(self) -> dict[str, dict[str, str]]:
        """For the model ("") and each submodule, map relative names to canonical names.

        Each relative name is listed both with and without its dots.
        """
        dotted: dict[str, dict[str, str]] = defaultdict(dict, {"": {}})
        for name, canonical in self.layout.canonical_names.items():
            parts = name.split(".")
            for depth in range(len(parts)):
                dotted[".".join(parts[:depth])][".".join(parts[depth:])] = canonical
        return {submodule: _dotless(names) | names for submodule, names in dotted.items()}


def _dotless(names: dict[str, str]) -> dict[str, str]:
    """Remove the dots from the keys, dropping keys that then collide, such as a.1.1 and a.11."""
    counts = Counter(name.replace(".", "") for name in names)
    return {short: own for n, own in names.items() if counts[short := n.replace(".", "")] == 1}
