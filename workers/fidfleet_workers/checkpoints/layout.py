"""The names and shapes that a model expects of a checkpoint."""

from collections import defaultdict
from collections.abc import Collection

import torch

from fidfleet_workers.checkpoints.names import bare


class Layout:
    """Names are bare (see `names.bare`), and a tied tensor goes by the first of its names."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        own = model.state_dict(keep_vars=True)
        ties = defaultdict(list)
        for name, tensor in own.items():
            ties[id(tensor)].append(name)
        # The names that load_state_dict wants, for each tensor.
        self.real_names = {bare(names[0]): names for names in ties.values()}
        # safetensors keeps a tied tensor under any one of its names.
        self.first_name = {
            bare(n): first for first, names in self.real_names.items() for n in names
        }
        self.shapes = {first: _shape(own[names[0]]) for first, names in self.real_names.items()}
        self.needed = [name for name in self.shapes if not name.endswith("num_batches_tracked")]
        saved = [(bare(ties[id(p)][0]), p) for p in model.parameters() if id(p) in ties]
        self.parameters = [name for name, _ in saved]
        self.trainable = [name for name, parameter in saved if parameter.requires_grad]
        self.top_level = {name.partition(".")[0] for name in self.first_name}

    def fits(self, name: str, tensor: torch.Tensor) -> bool:
        shape = self.shapes[name]
        return shape is None or shape == tensor.shape or (shape, tensor.shape) == ((), (1,))

    def matrix_shapes(self) -> set[tuple[int, ...]]:
        """The shapes of parameters with two or more axes, which other data seldom has by chance."""
        return {shape for name in self.parameters if (shape := self.shapes[name]) and shape[1:]}

    def covers_whole_layers(self, names: Collection[str]) -> bool:
        """Whether `names` could be all that was trained, if some layers were frozen."""
        layers = {name.rpartition(".")[0] for name in set(names).intersection(self.parameters)}
        return bool(layers) and all(
            name in names
            for name in self.trainable
            if name.rpartition(".")[0] in layers and "." in name
        )


def _shape(value: object) -> tuple[int, ...] | None:
    """None where any shape may do: a lazy layer's weight, or a module's extra state."""
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return None
    return tuple(value.shape)
