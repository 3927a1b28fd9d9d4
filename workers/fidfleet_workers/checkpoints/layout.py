"""The names and shapes that a model expects of a checkpoint."""

from collections import defaultdict
from collections.abc import Collection

import torch

from fidfleet_workers.checkpoints.names import strip_wrappers


class Layout:
    """The names and shapes of the tensors in a model's state dict.

    A tensor's canonical name is its state dict key without wrapper prefixes such as `module.`. A
    tied tensor has several keys, and takes its canonical name from the first.

    Attributes:
        state_dict_keys: For each canonical name, all the keys that `load_state_dict` expects.
        canonical_names: The canonical name for every key without its wrapper prefixes. It is needed
            because safetensors keeps a tied tensor under any one of its keys.
        shapes: The shape for each canonical name, or None if any shape is accepted.
        required: The canonical names that a checkpoint must supply.
        parameters: The canonical names of the parameters, in the order of `model.parameters()`.
        trainable: Those of `parameters` that require gradients.
        top_level: The first component of every name.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        state = model.state_dict(keep_vars=True)
        ties = defaultdict(list)
        for name, tensor in state.items():
            ties[id(tensor)].append(name)
        self.state_dict_keys = {strip_wrappers(keys[0]): keys for keys in ties.values()}
        groups = self.state_dict_keys.items()
        self.canonical_names = {strip_wrappers(key): name for name, keys in groups for key in keys}
        self.shapes = {name: _shape(state[keys[0]]) for name, keys in groups}
        self.required = [name for name in self.shapes if not name.endswith("num_batches_tracked")]
        saved = [(strip_wrappers(ties[id(p)][0]), p) for p in model.parameters() if id(p) in ties]
        self.parameters = [name for name, _ in saved]
        self.trainable = [name for name, parameter in saved if parameter.requires_grad]
        self.top_level = {name.partition(".")[0] for name in self.canonical_names}

    def fits(self, name: str, tensor: torch.Tensor) -> bool:
        """Return whether `tensor` has a shape that the model accepts for the canonical `name`."""
        shape = self.shapes[name]
        return shape is None or shape == tensor.shape or (shape, tensor.shape) == ((), (1,))

    def matrix_shapes(self) -> set[tuple[int, ...]]:
        """Return the parameter shapes with two or more axes, which other data seldom has."""
        return {shape for name in self.parameters if (shape := self.shapes[name]) and shape[1:]}

    def covers_whole_layers(self, names: Collection[str]) -> bool:
        """Return whether `names` has all the trainable parameters of each layer that it touches.

        If so, they could be everything that was trained while the other layers were frozen.
        """
        layers = {name.rpartition(".")[0] for name in set(names).intersection(self.parameters)}
        return bool(layers) and all(
            name in names
            for name in self.trainable
            if name.rpartition(".")[0] in layers and "." in name
        )


def _shape(value: object) -> tuple[int, ...] | None:
    """Return the shape, or None if any will do: for a lazy weight or a module's extra state."""
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return None
    return tuple(value.shape)
