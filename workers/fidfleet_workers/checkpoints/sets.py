"""Finds the sets of weights in a checkpoint that have a model's names."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from fidfleet_workers.checkpoints import names
from fidfleet_workers.checkpoints.averages import NameMap, ParameterMatcher
from fidfleet_workers.checkpoints.contents import Contents
from fidfleet_workers.checkpoints.layout import Layout

_MODEL_KEYS = ("model", "state_dict", "params")


@dataclass(eq=False)
class WeightSet:
    """One candidate for the model's weights in a checkpoint, such as the raw weights or an EMA.

    Attributes:
        key: The name by which the user chooses this set.
        prefix: The start that its tensors' names share: empty, or ending in a dot.
        layout: The layout of the model that it was matched to.
        sources: For each of the model's names that it supplies, the name in the checkpoint.
        is_average: Whether the weights are averaged, as an EMA's are.
        is_state_dict: Whether it is a whole state dict, rather than parameters only.
        base: For a set of parameters only, the raw weights that supply the remaining tensors.
        unexpected: The names of tensors in the same state dict that the model does not have.
    """

    key: str
    prefix: str
    layout: Layout
    sources: NameMap
    is_average: bool
    is_state_dict: bool = True
    base: "WeightSet | None" = None
    unexpected: list[str] = field(default_factory=list)

    def all_sources(self) -> NameMap:
        """Return `sources`, completed with the tensors that `base` supplies."""
        return (self.base.sources if self.base else {}) | self.sources

    def own_tensors(self) -> set[str]:
        """Return the checkpoint names that belong to this set, with every name of a tied tensor."""
        return {*self.sources.values(), *(self.prefix + n for n in self.layout.canonical_names)}


def find_sets(contents: Contents, layout: Layout) -> list[WeightSet]:
    """Find the whole state dicts and the parameter-only sets that have the model's names."""
    whole = list(_state_dicts(contents, layout))
    taken = {name for each in whole for name in each.own_tensors()}
    partial = list(_parameter_sets(contents, layout, taken))
    raw = [each for each in whole if not each.is_average] or whole
    return whole + [joined for each in partial for joined in _with_bases(each, raw, contents)]


def _state_dicts(contents: Contents, layout: Layout) -> Iterator[WeightSet]:
    tensors = contents.tensors
    required = layout.required or list(layout.shapes)[:1]
    anchors = [alias for alias, name in layout.canonical_names.items() if name == required[0]]
    prefixes = dict.fromkeys(
        name.removesuffix(anchor)
        for name in tensors
        for anchor in anchors
        if f".{name}".endswith(f".{anchor}")
    )
    aliases = {
        name: list(map(names.strip_wrappers, keys)) for name, keys in layout.state_dict_keys.items()
    }

    def source(prefix: str, name: str) -> str | None:
        return next((prefix + each for each in aliases[name] if prefix + each in tensors), None)

    for prefix in prefixes:
        if all(source(prefix, name) is not None for name in required):
            sources = {name: found for name in aliases if (found := source(prefix, name))}
            average = _is_average(prefix, sources[required[0]], contents)
            yield WeightSet(prefix.rstrip(".") or "root", prefix, layout, sources, average)


def _is_average(prefix: str, member: str, contents: Contents) -> bool:
    """Return whether the set under `prefix` is averaged. `member` names any of its tensors."""
    parts = prefix.split(".")
    if contents.swaps_ema and parts[0] in ("state_dict", "ema_state_dict"):
        return parts[0] == "state_dict"
    counters = (".".join([*parts[:depth], "n_averaged"]) for depth in range(len(parts)))
    if any(counter in contents.tensors for counter in counters):
        return True  # torch's AveragedModel
    # Lightning's WeightAveraging saves the average as `state_dict`.
    outer, lightning, _ = prefix.partition("state_dict.")
    if lightning and f"{outer}averaging_state.n_averaged" in contents.tensors:
        return True
    return names.is_average_name(f"{contents.locations[member].classes}.{prefix}")


def _parameter_sets(contents: Contents, layout: Layout, taken: set[str]) -> Iterator[WeightSet]:
    """Find parameter-only sets among the tensors not in `taken`, adding their names to it."""
    below = defaultdict(list)
    for name in contents.tensors:
        if name not in taken:
            parts = name.split(".")
            for depth in range(min(len(parts), 12)):
                below["".join(f"{part}." for part in parts[:depth])].append(name)
    matcher = ParameterMatcher(layout)
    trained = set(layout.trainable or layout.parameters)
    for prefix in sorted(below, key=len):
        average = _is_average(prefix, below[prefix][0], contents)
        if not average and (len(below[prefix]) < len(trained) or _is_not_weights(prefix)):
            continue
        inside = {
            n.removeprefix(prefix): contents.tensors[n] for n in below[prefix] if n not in taken
        }
        saved = {
            name: tensor
            for name, tensor in inside.items()
            if name in layout.canonical_names or not names.is_ignorable(name, tensor)
        }
        last = prefix.rstrip(".").rpartition(".")[2]
        of_submodule = average and (names.is_average_name(last) or last in _MODEL_KEYS)
        match = matcher.match(saved, of_submodule) if saved else None
        if not match:
            continue
        # Only an EMA of the generator may leave out layers that the model would train.
        if trained <= match.keys() or (average and not names.is_training_network(prefix)):
            sources = {name: prefix + source for name, source in match.items()}
            taken.update(sources.values())
            key = prefix.rstrip(".") or "root"
            yield WeightSet(key, prefix, layout, sources, average, is_state_dict=False)


def _is_not_weights(prefix: str) -> bool:
    return names.is_training_state(prefix) or names.is_raw_copy(prefix)


def _with_bases(partial: WeightSet, raw: list[WeightSet], contents: Contents) -> list[WeightSet]:
    """Pair `partial` with the raw weights that complete it: one set for each, if several could."""
    locations = contents.locations
    raw = [each for each in raw if not locations[next(iter(each.sources.values()))].in_module]
    fitting = [
        each
        for each in raw
        if all(each.layout.fits(n, contents.tensors[source]) for n, source in each.sources.items())
    ]
    if len(fitting) > 1 and not all(name in partial.sources for name in partial.layout.required):
        # Prefer the raw weights saved nearest to the EMA, such as in the same dict or file.
        shared = [
            names.shared_depth([each.prefix.split("."), partial.prefix.split(".")])
            for each in fitting
        ]
        fitting = [each for each, n in zip(fitting, shared, strict=True) if n == max(shared)]
        if len(fitting) > 1:
            return [replace(partial, key=f"{partial.key}+{b.key}", base=b) for b in fitting]
    return [replace(partial, base=next(iter(fitting), None))]
