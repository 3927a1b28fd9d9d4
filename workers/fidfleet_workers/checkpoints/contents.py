"""Flattens a checkpoint, so that every tensor has a dotted name however deeply it was nested."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from fidfleet_workers.checkpoints.errors import expands_too_much
from fidfleet_workers.checkpoints.names import strip_wrappers
from fidfleet_workers.checkpoints.placeholders import Global, Placeholder
from fidfleet_workers.checkpoints.reading import read_checkpoint, size_on_disk, wrap_read_errors
from fidfleet_workers.checkpoints.tensors import array_to_tensor

_MAX_DEPTH = 300
_SPARE_ELEMENTS = 4_000_000  # a model this small is allowed whatever the size of the file


@dataclass(frozen=True)
class TensorLocation:
    """Where in the checkpoint a tensor was found.

    Attributes:
        container: The keys that lead to the dict or list that holds the tensor.
        object_name: The dotted name of the outermost pickled object around it, if there is one.
        classes: The class names of all the pickled objects around it, joined by dots.
        in_module: Whether one of those objects is an `nn.Module`.
        is_array: Whether it was saved as a NumPy array.
    """

    container: tuple[str, ...] = ()
    object_name: str | None = None
    classes: str = ""
    in_module: bool = False
    is_array: bool = False


@dataclass
class Contents:
    """The tensors of a checkpoint, by dotted name without wrapper prefixes such as `module.`.

    Attributes:
        path: The checkpoint's file or folder.
        size: Its size on disk, in bytes.
        tensors: The first tensor that was found under each name.
        locations: Where each of `tensors` was found.
        duplicates: Further tensors that have the same name once wrapper prefixes are removed.
        embedded_files: The names of byte strings that are themselves a zip archive or a pickle.
        swaps_ema: Whether the file is from MMEngine, whose hook saves the average as `state_dict`
            and the raw weights as `ema_state_dict`.
    """

    path: Path
    size: int
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    locations: dict[str, TensorLocation] = field(default_factory=dict)
    duplicates: dict[str, list[torch.Tensor]] = field(default_factory=dict)
    embedded_files: list[str] = field(default_factory=list)
    swaps_ema: bool = False

    def could_hold(self, elements: int) -> bool:
        """Return whether the checkpoint is large enough to store this many tensor elements.

        Expanded or overlapping tensors can claim any shape, whereas real weights take up disk
        space. This check stops a small file from causing a huge allocation.
        """
        return elements <= self.size + _SPARE_ELEMENTS


def read_contents(path: Path) -> Contents:
    """Read a checkpoint file or folder, and flatten it into named tensors."""
    saved = read_checkpoint(path)
    with wrap_read_errors(path):
        contents = Contents(path, size_on_disk(path))
        if isinstance(saved, dict):
            contents.swaps_ema = saved.keys() >= {"message_hub", "state_dict", "ema_state_dict"}
        _TensorCollector(saved, contents).visit(saved, "", TensorLocation())
    return contents


class _TensorCollector:
    """Walks nested containers depth first, adding each tensor to a `Contents`.

    A shared container is visited once under each of its names, and the number of names can grow
    exponentially. `budget` limits that work in proportion to the size of the structure.
    """

    def __init__(self, saved: object, contents: Contents) -> None:
        self.contents = contents
        self.children = _branches_with_tensors(saved)
        self.budget = 2_000_000 + 2_000 * sum(map(len, self.children.values()))
        self.ancestors: set[int] = set()
        self.seen_objects: set[int] = set()

    def visit(self, value: object, path: str, location: TensorLocation) -> None:
        """Collect the tensors in `value`, whose dotted name is `path` (with a trailing dot)."""
        self.budget -= 200 + len(path)
        if self.budget < 0 or len(self.ancestors) > _MAX_DEPTH:
            raise expands_too_much()
        if _is_leaf(value):
            self._add(strip_wrappers(path).rstrip("."), value, location)
            return
        if id(value) in self.ancestors or id(value) in self.seen_objects:
            return
        if isinstance(value, Placeholder):
            self.seen_objects.add(id(value))
            location = replace(
                location,
                object_name=location.object_name or strip_wrappers(path).rstrip(".") or "root",
                classes=f"{location.classes}.{value.name.rpartition('.')[2]}"[-500:],
                in_module=location.in_module or value.is_module,
            )
        self.ancestors.add(id(value))
        for key, child in self.children.get(id(value), ()):
            name = _key_to_text(key)
            inner = location
            if not _is_leaf(child):
                inner = replace(location, container=(*location.container, name))
            self.visit(child, path if key is _SAME_NAME else f"{path}{name}.", inner)
        self.ancestors.remove(id(value))

    def _add(self, name: str, value: object, location: TensorLocation) -> None:
        contents = self.contents
        if isinstance(value, Placeholder):
            value, location = array_to_tensor(value), replace(location, is_array=True)
        if not isinstance(value, torch.Tensor):
            contents.embedded_files.append(name)
        elif name not in contents.tensors:
            contents.tensors[name], contents.locations[name] = value, location
        elif contents.tensors[name] is not value:
            contents.duplicates.setdefault(name, []).append(value)


_SAME_NAME = object()
"""The key of a child that adds nothing to the name, such as a module's `_parameters`."""


def _is_leaf(value: object) -> bool:
    if isinstance(value, Placeholder):
        return array_to_tensor(value) is not None
    if isinstance(value, bytes):
        return value.startswith((b"PK\3\4", b"\x80\2", b"\x80\4", b"\x80\5")) and len(value) > 100
    return isinstance(value, torch.Tensor)


def _children(value: object) -> Iterator[tuple[object, object]]:
    if isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from enumerate(value)
    elif isinstance(value, Placeholder):
        if value.is_module:  # name its tensors as its state_dict() would
            for part in ("_parameters", "_buffers", "_modules"):
                yield _SAME_NAME, value.attributes.get(part)
        else:
            yield _SAME_NAME, value.attributes or value.state
        for items in (value.items, value.elements, value.arguments):
            yield _SAME_NAME, items


def _branches_with_tensors(saved: object) -> dict[int, list[tuple[object, object]]]:
    """Map the id of each container to its (key, child) pairs that lead to a tensor.

    Each container is examined once, so logs and settings cost little however they are nested.
    """
    values = {id(saved): saved}
    parents = defaultdict(list)
    pending, leaves = [saved], []
    while pending:
        value = pending.pop()
        if _is_leaf(value):
            leaves.append(id(value))
            continue
        for _, child in _children(value):
            if isinstance(child, dict | list | tuple | bytes | Placeholder | torch.Tensor):
                parents[id(child)].append(id(value))
                if id(child) not in values:
                    values[id(child)] = child
                    pending.append(child)
    useful, frontier = set(leaves), list(leaves)
    while frontier:
        new = set(parents[frontier.pop()]) - useful
        useful |= new
        frontier.extend(new)
    return {
        each: [(key, child) for key, child in _children(values[each]) if id(child) in useful]
        for each in useful.difference(leaves)
    }


def _key_to_text(key: object) -> str:
    if isinstance(key, Global | Placeholder):  # older Lightning keys callbacks by their class
        return key.name.rpartition(".")[2]
    return str(key) if isinstance(key, str | int | float | bytes | tuple | None) else "_"
