"""Accounts for every tensor of a checkpoint: which sets fit the model, and what is left over."""

from collections import defaultdict
from collections.abc import Sequence

from fidfleet_workers.checkpoints import names
from fidfleet_workers.checkpoints.contents import Contents, Place
from fidfleet_workers.checkpoints.errors import WeightsRefused
from fidfleet_workers.checkpoints.layout import Layout
from fidfleet_workers.checkpoints.sets import WeightSet, find_sets
from fidfleet_workers.checkpoints.tensors import address, same_values

_MOST_COMPARISONS = 50_000_000


class Survey:
    """Several layouts are the sizes that one architecture might have."""

    def __init__(self, contents: Contents, layouts: Sequence[Layout]) -> None:
        self.contents = contents
        self.layouts = layouts
        found = [each for layout in layouts for each in find_sets(contents, layout)]
        if len(found) * len(contents.tensors) > _MOST_COMPARISONS:
            raise WeightsRefused(
                f"{contents.path.name} repeats the model's names {len(found)} times. "
                "Save the one state_dict that you want to score."
            )
        self._claimed = {name for each in found for name in each.own_tensors()}
        for each in found:
            each.unexpected = self._unexpected(each) if each.is_state_dict else []
        by_key: dict[str, WeightSet] = {}
        for each in found:  # one key can be found under several layouts
            earlier = by_key.get(each.key)
            if earlier is None or (self._wrong_shape(earlier) and not self._wrong_shape(each)):
                by_key[each.key] = each
            elif earlier.prefix != each.prefix:
                raise WeightsRefused(
                    f"{contents.path.name} has two sets of weights that are both called "
                    f"{each.key}. Save them under different keys."
                )
            elif self.misfit(earlier) and not self.misfit(each):
                by_key[each.key] = each
        self.sets = [each for each in by_key.values() if not self._is_copy(each, found)]
        self.usable = [s for s in self.sets if not self.misfit(s) and not self.place(s).in_module]
        # The names of what may be the weights that the user wants, but cannot be loaded.
        self.unusable = self._unusable()

    def place(self, weights: WeightSet) -> Place:
        return self.contents.places[next(iter(weights.sources.values()))]

    def misfit(self, weights: WeightSet) -> str | None:
        """Why the set does not fit the model, if it does not."""
        sources = weights.all_sources()
        if lacking := [name for name in weights.layout.needed if name not in sources]:
            return f"{weights.key} lacks {lacking[0]}, and no raw weights beside it supply that"
        if unexpected := (weights.base or weights).unexpected:
            return f"the model has no place for {', '.join(unexpected[:3])}"
        return self._wrong_shape(weights)

    def _wrong_shape(self, weights: WeightSet) -> str | None:
        for name, source in weights.all_sources().items():
            if not weights.layout.fits(name, tensor := self.contents.tensors[source]):
                wanted = weights.layout.shapes[name]
                return f"{source} has shape {tuple(tensor.shape)}, and the model wants {wanted}"
        return None

    def _unexpected(self, weights: WeightSet) -> list[str]:
        """Tensors in the same state dict that are neither the model's nor known to be harmless."""
        places, own = self.contents.places, weights.own_tensors()
        holders = {places[source].holder for source in weights.sources.values()}
        outer = min(holders)[: names.shared_depth(holders)]

        def is_unexpected(full_name: str) -> bool:
            name, place = full_name.removeprefix(weights.prefix), places[full_name]
            if place.is_array and not self.place(weights).is_array:
                return False
            if name.partition(".")[0] in weights.layout.top_level:
                return full_name not in self._claimed or not names.names_average(name)
            # A state dict is flat, unless it was put together from one dict for each part.
            if place.holder not in holders and (
                len(holders) == 1 or place.holder[: len(outer)] != outer
            ):
                return False
            # An EMA that cannot be loaded is reported as such, in `unusable`.
            if full_name in self._claimed or (names.names_ema(name) and not weights.is_average):
                return False
            return not names.cannot_matter(name, self.contents.tensors[full_name])

        return [
            n for n in places if n.startswith(weights.prefix) and n not in own and is_unexpected(n)
        ]

    def _is_copy(self, weights: WeightSet, others: list[WeightSet]) -> bool:
        """Lightning's hyper_parameters, for one, can hold the network a second time."""
        tensors = self.contents.tensors
        if self.place(weights).object_name is None or self._wrong_shape(weights):
            return False
        return any(
            other.is_state_dict
            and self.place(other).object_name is None
            and all(
                name in other.sources and same_values(tensors[source], tensors[other.sources[name]])
                for name, source in weights.sources.items()
            )
            for other in others
        )

    def _unusable(self) -> list[str]:
        """Averages that do not fit, and pickled objects that hold tensors of the model's shapes."""
        found = [
            each.key
            for each in self.sets
            if each not in self.usable
            and (each.is_average or (self.place(each).in_module and not self.misfit(each)))
        ]
        found += filter(names.names_average, self.contents.embedded_files)
        matrices = [layout.matrix_shapes() for layout in self.layouts]
        in_objects = defaultdict(set)
        tensors = self.contents.tensors
        known = {address(tensors[name]) for name in self._claimed.intersection(tensors)}
        for name, tensor in tensors.items():
            if name in self._claimed or tensor.numel() <= 1:
                continue
            place, shape = self.contents.places[name], tuple(tensor.shape)
            label = f"{place.classes}.{name}"
            is_weight = any(shape in shapes for shapes in matrices)
            is_log = names.is_training_state(name.rpartition(".")[2]) or place.is_array
            if (names.names_ema(label) and not is_log) or (
                is_weight and names.names_average(label)
            ):
                found.append(place.object_name or _up_to_average(name))
            elif place.object_name and not (
                address(tensor) in known or names.is_training_state(label)
            ):
                in_objects[place.object_name].add(shape)
        found += [
            name
            for name, held in in_objects.items()
            if any(shapes and shapes <= held for shapes in matrices)
        ]
        offered = {each.key for each in self.usable}
        # The average of a wrapper has more than the model's tensors, such as a noise schedule.
        averages = [each.key for each in self.usable if each.is_average]
        kept = [
            name
            for name in found
            if not names.is_training_network(name)
            and not any(key.startswith(f"{name}.") for key in averages)
        ]
        return [f"{name}.*" if name in offered else name for name in dict.fromkeys(kept)]


def _up_to_average(name: str) -> str:
    """state_dict.model_ema.convweight becomes state_dict.model_ema."""
    parts = name.split(".")
    cut = next((n for n, part in enumerate(parts, 1) if names.names_average(part)), len(parts))
    return ".".join(parts[:cut])
