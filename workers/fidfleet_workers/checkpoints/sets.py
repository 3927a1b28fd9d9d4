"""Finds the sets of weights in a checkpoint that have a model's names."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from fidfleet_workers.checkpoints import names
from fidfleet_workers.checkpoints.averages import NameMap, ParameterMatcher
from fidfleet_workers.checkpoints.contents import Contents, TensorLocation
from fidfleet_workers.checkpoints.layout import Layout

_MODEL_KEYS = ("model", "state_dict", "params")


@dataclass(eq=False)
class WeightSet:
    """One candidate for the model's weights in a checkpoint, such as the raw weights or an EMA.

    Attributes:
        contents: The checkpoint that it is in.
        key: The name by which the user chooses this set.
        prefix: The start that its tensors' names share: empty, or ending in a dot.
        layout: The layout of the model that it was matched to.
        sources: For each of the model's names that it supplies, the name in the checkpoint.
        is_average: Whether the weights are averaged, as an EMA's are.
        is_state_dict: Whether it is a whole state dict, rather than parameters only.
        base: For a set of parameters only, the raw weights that supply the remaining tensors.
        unexpected: The names of tensors in the same state dict that the model does not have.
    """

    contents: Contents = field(repr=False)
    key: str
    prefix: str
    layout: Layout
    sources: NameMap
    is_average: bool
    is_state_dict: bool = True
    base: "WeightSet | None" = None
    unexpected: list[str] = field(default_factory=list)

    @property
    def location(self) -> TensorLocation:
        """Where the set was found, which is taken from its first tensor."""
        return self.contents.locations[next(iter(self.sources.values()))]

    def mismatch(self) -> str | None:
        """Explain why the set does not fit the model, or return None if it fits."""
        sources = self.all_sources()
        if missing := [name for name in self.layout.required if name not in sources]:
            return f"{self.key} lacks {missing[0]}, and there are no raw weights to take it from"
        if unexpected := (self.base or self).unexpected:
            return f"the model has no place for {', '.join(unexpected[:3])}"
        return self.wrong_shape()

    def wrong_shape(self) -> str | None:
        """Describe the first tensor whose shape the model does not accept, if there is one."""
        for name, source in self.all_sources().items():
            if not self.layout.fits(name, tensor := self.contents.tensors[source]):
                wanted = self.layout.shapes[name]
                return f"{source} has shape {tuple(tensor.shape)}, and the model wants {wanted}"
        return None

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
    return whole + [joined for each in partial for joined in _with_bases(each, raw)]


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
            yield WeightSet(
                contents, prefix.rstrip(".") or "root", prefix, layout, sources, average
            )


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
        saved = {}
        for source in below[prefix]:
            if source not in taken:
                name, tensor = source.removeprefix(prefix), contents.tensors[source]
                if name in layout.canonical_names or not names.is_ignorable(name, tensor):
                    saved[name] = tensor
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
            yield WeightSet(contents, key, prefix, layout, sources, average, is_state_dict=False)


def _is_not_weights(prefix: str) -> bool:
    return names.is_training_state(prefix) or names.is_raw_copy(prefix)


def _with_bases(partial: WeightSet, raw: list[WeightSet]) -> list[WeightSet]:
    """Pair `partial` with the raw weights that complete it: one set for each, if several could."""
    fitting = [each for each in raw if not each.location.in_module and not each.wrong_shape()]
    if len(fitting) > 1 and not all(name in partial.sources for name in partial.layout.required):
        # Prefer the raw weights saved nearest to the EMA, such as in the same dict or file.
        parts = partial.prefix.split(".")
        shared = [names.shared_depth([each.prefix.split("."), parts]) for each in fitting]
        fitting = [each for each, n in zip(fitting, shared, strict=True) if n == max(shared)]
        if len(fitting) > 1:
            return [replace(partial, key=f"{partial.key}+{b.key}", base=b) for b in fitting]
    return [replace(partial, base=next(iter(fitting), None))]
