"""Finds the sets of weights in a checkpoint that have a model's names."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from fidfleet_workers.checkpoints import names
from fidfleet_workers.checkpoints.averages import Match, Matcher
from fidfleet_workers.checkpoints.contents import Contents
from fidfleet_workers.checkpoints.layout import Layout

_HOLDS_A_MODEL = ("model", "state_dict", "params")


@dataclass(eq=False)
class WeightSet:
    key: str  # what the user gives to choose it
    prefix: str
    layout: Layout
    sources: Match
    is_average: bool
    is_state_dict: bool = True
    # For an EMA of parameters only, the raw weights that supply the rest.
    base: "WeightSet | None" = None
    # Tensors that lie among the weights and have no place in the model.
    unexpected: list[str] = field(default_factory=list)

    def all_sources(self) -> Match:
        return (self.base.sources if self.base else {}) | self.sources

    def own_tensors(self) -> set[str]:
        """The names in the file that belong to this set, with every name of a tied tensor."""
        return {*self.sources.values(), *(self.prefix + n for n in self.layout.first_name)}


def find_sets(contents: Contents, layout: Layout) -> list[WeightSet]:
    whole = list(_state_dicts(contents, layout))
    taken = {name for each in whole for name in each.own_tensors()}
    partial = list(_parameter_sets(contents, layout, taken))
    raw = [each for each in whole if not each.is_average] or whole
    return whole + [joined for each in partial for joined in _with_bases(each, raw, contents)]


def _state_dicts(contents: Contents, layout: Layout) -> Iterator[WeightSet]:
    tensors = contents.tensors
    needed = layout.needed or list(layout.shapes)[:1]
    anchors = [name for name, first in layout.first_name.items() if first == needed[0]]
    prefixes = dict.fromkeys(
        name.removesuffix(anchor)
        for name in tensors
        for anchor in anchors
        if f".{name}".endswith(f".{anchor}")
    )
    spellings = {first: list(map(names.bare, real)) for first, real in layout.real_names.items()}

    def source(prefix: str, name: str) -> str | None:
        return next((prefix + each for each in spellings[name] if prefix + each in tensors), None)

    for prefix in prefixes:
        if all(source(prefix, name) is not None for name in needed):
            sources = {name: found for name in spellings if (found := source(prefix, name))}
            average = _is_average(prefix, sources[needed[0]], contents)
            yield WeightSet(prefix.rstrip(".") or "root", prefix, layout, sources, average)


def _is_average(prefix: str, member: str, contents: Contents) -> bool:
    parts = prefix.split(".")
    if contents.swaps_ema and parts[0] in ("state_dict", "ema_state_dict"):
        return parts[0] == "state_dict"
    if any(".".join([*parts[:cut], "n_averaged"]) in contents.tensors for cut in range(len(parts))):
        return True  # torch's AveragedModel
    # Lightning's WeightAveraging saves the average as `state_dict`.
    outer, lightning, _ = prefix.partition("state_dict.")
    if lightning and f"{outer}averaging_state.n_averaged" in contents.tensors:
        return True
    return names.names_average(f"{contents.places[member].classes}.{prefix}")


def _parameter_sets(contents: Contents, layout: Layout, taken: set[str]) -> Iterator[WeightSet]:
    below = defaultdict(list)
    for name in contents.tensors:
        if name not in taken:
            parts = name.split(".")
            for cut in range(min(len(parts), 12)):
                below["".join(f"{part}." for part in parts[:cut])].append(name)
    matcher = Matcher(layout)
    everything = set(layout.trainable or layout.parameters)
    for prefix in sorted(below, key=len):
        average = _is_average(prefix, below[prefix][0], contents)
        if not average and (len(below[prefix]) < len(everything) or _is_not_weights(prefix)):
            continue
        inside = {
            n.removeprefix(prefix): contents.tensors[n] for n in below[prefix] if n not in taken
        }
        saved = {
            name: tensor
            for name, tensor in inside.items()
            if name in layout.first_name or not names.cannot_matter(name, tensor)
        }
        last = prefix.rstrip(".").rpartition(".")[2]
        of_submodule = average and (names.names_average(last) or last in _HOLDS_A_MODEL)
        match = matcher.match(saved, of_submodule) if saved else None
        if not match:
            continue
        # Only an EMA of the generator may leave out layers that the model would train.
        if everything <= match.keys() or (average and not names.is_training_network(prefix)):
            sources = {name: prefix + source for name, source in match.items()}
            taken.update(sources.values())
            key = prefix.rstrip(".") or "root"
            yield WeightSet(key, prefix, layout, sources, average, is_state_dict=False)


def _is_not_weights(prefix: str) -> bool:
    return names.is_training_state(prefix) or names.is_raw_copy(prefix)


def _with_bases(partial: WeightSet, raw: list[WeightSet], contents: Contents) -> list[WeightSet]:
    """`partial` with the raw weights that complete it, or one choice for each if several could."""
    places = contents.places
    raw = [each for each in raw if not places[next(iter(each.sources.values()))].in_module]
    fitting = [
        each
        for each in raw
        if all(each.layout.fits(n, contents.tensors[source]) for n, source in each.sources.items())
    ]
    if len(fitting) > 1 and not all(name in partial.sources for name in partial.layout.needed):
        # Raw weights that were saved in the same dict or file are the EMA's own.
        shared = [
            names.shared_depth([each.prefix.split("."), partial.prefix.split(".")])
            for each in fitting
        ]
        fitting = [each for each, n in zip(fitting, shared, strict=True) if n == max(shared)]
        if len(fitting) > 1:
            return [replace(partial, key=f"{partial.key}+{b.key}", base=b) for b in fitting]
    return [replace(partial, base=next(iter(fitting), None))]
