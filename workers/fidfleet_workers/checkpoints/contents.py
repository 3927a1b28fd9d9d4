"""Every tensor of a checkpoint under one dotted name, however deeply it was nested."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from fidfleet_workers.checkpoints.errors import unfolds
from fidfleet_workers.checkpoints.names import bare
from fidfleet_workers.checkpoints.placeholders import Global, Placeholder
from fidfleet_workers.checkpoints.reading import read_checkpoint, refused_as, size_on_disk
from fidfleet_workers.checkpoints.tensors import array_to_tensor

_DEEPEST = 300
_SMALL_MODEL = 4_000_000  # elements


@dataclass(frozen=True)
class Place:
    """Where in the checkpoint a tensor was found."""

    holder: tuple[str, ...] = ()  # the keys that lead to its dict or list
    object_name: str | None = None  # the outermost pickled object around it
    classes: str = ""  # the classes of all the objects around it
    in_module: bool = False
    is_array: bool = False


@dataclass
class Contents:
    path: Path
    size: int  # bytes on disk
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    places: dict[str, Place] = field(default_factory=dict)
    # Tensors that have the name of another one, once `module.` and the like are dropped.
    namesakes: dict[str, list[torch.Tensor]] = field(default_factory=dict)
    # The names of bytes that are themselves a saved file.
    embedded_files: list[str] = field(default_factory=list)
    # MMEngine's hook saves the average as `state_dict`, and the raw weights as `ema_state_dict`.
    swaps_ema: bool = False

    def could_hold(self, elements: int) -> bool:
        """Expanded or overlapping tensors can claim any size. Real weights take up room."""
        return elements <= self.size + _SMALL_MODEL


def read_contents(path: Path) -> Contents:
    saved = read_checkpoint(path)
    with refused_as(path):
        contents = Contents(path, size_on_disk(path))
        if isinstance(saved, dict):
            contents.swaps_ema = saved.keys() >= {"message_hub", "state_dict", "ema_state_dict"}
        _Walk(saved, contents).visit(saved, "", Place())
    return contents


class _Walk:
    def __init__(self, saved: object, contents: Contents) -> None:
        self.contents = contents
        self.children = _branches_with_tensors(saved)
        # A container that is shared is visited under each of its names, which can multiply.
        self.budget = 2_000_000 + 2_000 * sum(map(len, self.children.values()))
        self.open: set[int] = set()
        self.seen_objects: set[int] = set()

    def visit(self, value: object, path: str, place: Place) -> None:
        self.budget -= 200 + len(path)
        if self.budget < 0 or len(self.open) > _DEEPEST:
            raise unfolds()
        if _is_leaf(value):
            self._add(bare(path).rstrip("."), value, place)
            return
        if id(value) in self.open or id(value) in self.seen_objects:
            return
        if isinstance(value, Placeholder):
            self.seen_objects.add(id(value))
            place = replace(
                place,
                object_name=place.object_name or bare(path).rstrip(".") or "root",
                classes=f"{place.classes}.{value.name.rpartition('.')[2]}"[-500:],
                in_module=place.in_module or value.is_module,
            )
        self.open.add(id(value))
        for key, child in self.children.get(id(value), ()):
            name = _key_to_text(key)
            inner = place if _is_leaf(child) else replace(place, holder=(*place.holder, name))
            self.visit(child, path if key is _SAME_NAME else f"{path}{name}.", inner)
        self.open.remove(id(value))

    def _add(self, name: str, value: object, place: Place) -> None:
        contents = self.contents
        if isinstance(value, Placeholder):
            value, place = array_to_tensor(value), replace(place, is_array=True)
        if not isinstance(value, torch.Tensor):
            contents.embedded_files.append(name)
        elif name not in contents.tensors:
            contents.tensors[name], contents.places[name] = value, place
        elif contents.tensors[name] is not value:
            contents.namesakes.setdefault(name, []).append(value)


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
        if value.is_module:  # gives the names of its state_dict
            for part in ("_parameters", "_buffers", "_modules"):
                yield _SAME_NAME, value.attributes.get(part)
        else:
            yield _SAME_NAME, value.attributes or value.state
        for items in (value.items, value.elements, value.arguments):
            yield _SAME_NAME, items


def _branches_with_tensors(saved: object) -> dict[int, list[tuple[object, object]]]:
    """By the id of each container, its children that lead to a tensor.

    Each container is looked at once, so logs and settings cost little however they are nested.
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
    useful, rising = set(leaves), list(leaves)
    while rising:
        new = set(parents[rising.pop()]) - useful
        useful |= new
        rising.extend(new)
    return {
        each: [(key, child) for key, child in _children(values[each]) if id(child) in useful]
        for each in useful.difference(leaves)
    }


def _key_to_text(key: object) -> str:
    if isinstance(key, Global | Placeholder):  # Lightning once keyed callbacks by their class
        return key.name.rpartition(".")[2]
    return str(key) if isinstance(key, str | int | float | bytes | tuple | None) else "_"
