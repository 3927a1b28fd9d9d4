"""Accounts for every tensor of a checkpoint: which sets fit the model, and what is left over."""

from collections import defaultdict
from collections.abc import Sequence

from fidfleet_workers.checkpoints import names
from fidfleet_workers.checkpoints.contents import Contents
from fidfleet_workers.checkpoints.errors import WeightsRefused
from fidfleet_workers.checkpoints.layout import Layout
from fidfleet_workers.checkpoints.sets import WeightSet, find_sets
from fidfleet_workers.checkpoints.tensors import data_address, same_values

_MAX_COMPARISONS = 50_000_000


class CheckpointAnalysis:
    """The sets of weights in a checkpoint, classified by whether they can be loaded.

    Attributes:
        contents: The checkpoint's tensors.
        layouts: One layout for each size that the model's architecture might have.
        sets: Every set that has the model's names, except for copies inside pickled objects.
        plain_sets: Those of `sets` that are not inside a pickled `nn.Module`.
        usable: Those of `plain_sets` that fit the model.
        unusable: The keys of anything that may be the weights that the user wants, but cannot be
            loaded.
    """

    def __init__(self, contents: Contents, layouts: Sequence[Layout]) -> None:
        self.contents = contents
        self.layouts = layouts
        found = [each for layout in layouts for each in find_sets(contents, layout)]
        if len(found) * len(contents.tensors) > _MAX_COMPARISONS:
            raise WeightsRefused(
                f"{contents.path.name} repeats the model's names {len(found)} times. "
                "Save the one state_dict that you want to score."
            )
        self._claimed = {name for each in found for name in each.own_tensors()}
        for each in found:
            each.unexpected = self._unexpected(each) if each.is_state_dict else []
        by_key: dict[str, WeightSet] = {}
        for each in found:  # if several layouts find the same key, keep the best fit
            earlier = by_key.get(each.key)
            if earlier is None or (earlier.wrong_shape() and not each.wrong_shape()):
                by_key[each.key] = each
            elif earlier.prefix != each.prefix:
                raise WeightsRefused(
                    f"{contents.path.name} has two sets of weights that are both called "
                    f"{each.key}. Save them under different keys."
                )
            elif earlier.mismatch() and not each.mismatch():
                by_key[each.key] = each
        self.sets = [each for each in by_key.values() if not self._is_copy(each, found)]
        self.plain_sets = [each for each in self.sets if not each.location.in_module]
        self.usable = [each for each in self.plain_sets if not each.mismatch()]
        self.unusable = self._unusable()

    def _unexpected(self, weights: WeightSet) -> list[str]:
        """List the tensors in the set's state dict that are neither the model's nor ignorable."""
        locations, own = self.contents.locations, weights.own_tensors()
        containers = {locations[source].container for source in weights.sources.values()}
        outer = min(containers)[: names.shared_depth(containers)]

        def is_unexpected(full_name: str) -> bool:
            name, location = full_name.removeprefix(weights.prefix), locations[full_name]
            if location.is_array and not weights.location.is_array:
                return False
            if name.partition(".")[0] in weights.layout.top_level:
                return full_name not in self._claimed or not names.is_average_name(name)
            # Other containers are outside the state dict, unless it is built of one dict per part.
            if location.container not in containers and (
                len(containers) == 1 or location.container[: len(outer)] != outer
            ):
                return False
            # An EMA that cannot be loaded is reported in `unusable`, not as an unexpected tensor.
            if full_name in self._claimed or (names.is_ema_name(name) and not weights.is_average):
                return False
            return not names.is_ignorable(name, self.contents.tensors[full_name])

        extra = (name for name in locations if name.startswith(weights.prefix) and name not in own)
        return list(filter(is_unexpected, extra))

    def _is_copy(self, weights: WeightSet, others: list[WeightSet]) -> bool:
        """Return whether the set is inside a pickled object and equals a plain state dict.

        For example, Lightning's `hyper_parameters` can hold the network a second time.
        """
        tensors = self.contents.tensors
        if weights.location.object_name is None or weights.wrong_shape():
            return False
        return any(
            other.is_state_dict
            and other.location.object_name is None
            and all(
                name in other.sources and same_values(tensors[source], tensors[other.sources[name]])
                for name, source in weights.sources.items()
            )
            for other in others
        )

    def _unusable(self) -> list[str]:
        """List averages that do not fit, and pickled objects with tensors of the model's shapes."""
        found = [
            each.key
            for each in self.sets
            if each not in self.usable
            and (each.is_average or (each.location.in_module and not each.mismatch()))
        ]
        found += filter(names.is_average_name, self.contents.embedded_files)
        matrices = [layout.matrix_shapes() for layout in self.layouts]
        in_objects = defaultdict(set)
        tensors = self.contents.tensors
        known = {data_address(tensors[name]) for name in self._claimed.intersection(tensors)}
        for name, tensor in tensors.items():
            if name in self._claimed or tensor.numel() <= 1:
                continue
            location, shape = self.contents.locations[name], tuple(tensor.shape)
            label = f"{location.classes}.{name}"
            is_weight = any(shape in shapes for shapes in matrices)
            is_log = names.is_training_state(name.rpartition(".")[2]) or location.is_array
            is_ema = names.is_ema_name(label) and not is_log
            if is_ema or (is_weight and names.is_average_name(label)):
                found.append(location.object_name or _average_prefix(name))
            elif location.object_name and not (
                data_address(tensor) in known or names.is_training_state(label)
            ):
                in_objects[location.object_name].add(shape)
        for name, held in in_objects.items():
            if any(shapes and shapes <= held for shapes in matrices):
                found.append(name)
        offered = {each.key for each in self.usable}
        # A usable average of a wrapper may have extra tensors, such as a noise schedule: skip them.
        averages = [each.key for each in self.usable if each.is_average]
        kept = [
            name
            for name in found
            if not names.is_training_network(name)
            and not any(key.startswith(f"{name}.") for key in averages)
        ]
        return [f"{name}.*" if name in offered else name for name in dict.fromkeys(kept)]


def _average_prefix(name: str) -> str:
    """state_dict.model_ema.convweight becomes state_dict.model_ema."""
    parts = name.split(".")
    depth = next((n for n, part in enumerate(parts, 1) if names.is_average_name(part)), len(parts))
    return ".".join(parts[:depth])
