"""The settings that a sweep varies, and where each cell lies on them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from fidfleet.plan.checkpoints import step_of
from fidfleet_storage.errors import redact
from fidfleet_storage.records.labels import value_text


@dataclass(frozen=True)
class Setting:
    """The checkpoint, or one option of the grid.

    Attributes:
        name: The option's name, or "checkpoint".
        values: As they were given.
        texts: How tables and plots show each.
        numbers: Each one's position on an axis, if all are numbers or checkpoints with a step.
    """

    name: str
    values: Sequence[Any]
    texts: Sequence[str]
    numbers: Sequence[float] | None
    is_checkpoint: bool = False

    def place(self, checkpoint: str | None, options: Mapping[str, Any]) -> int:
        """Return the index of a cell's value among `values`."""
        own = checkpoint if self.is_checkpoint else options[self.name]
        return [repr(value) for value in self.values].index(repr(own))  # True is not 1


@dataclass(frozen=True)
class Settings:
    """Those settings of a sweep that have more than one value."""

    varied: tuple[Setting, ...]

    @classmethod
    def of(cls, checkpoints: Sequence[str | None], grid: Mapping[str, Sequence[Any]]) -> Self:
        """Describe the settings, given the checkpoint of each cell and the grid."""
        paths = list(dict.fromkeys(filter(None, checkpoints)))
        names = [path.rstrip("/") for path in paths]
        while all("/" in name for name in names) and len({n.split("/")[0] for n in names}) == 1:
            names = [name.partition("/")[2] for name in names]  # without the shared folders
        steps = {step: None for name in names if (step := step_of(name)) is not None}
        found = [
            Setting(
                "checkpoint", paths, names, [*steps] if len(steps) == len(names) else None, True
            )
        ]
        for name, values in grid.items():
            numbers = values if all(type(each) in (int, float) for each in values) else None
            found.append(Setting(name, values, [redact(value_text(v)) for v in values], numbers))
        return cls(tuple(each for each in found if len(each.values) > 1))

    def texts(self, checkpoint: str | None, options: Mapping[str, Any]) -> list[str]:
        """Return a cell's value of each setting, as text."""
        return [each.texts[each.place(checkpoint, options)] for each in self.varied]

    def title(self, checkpoint: str | None, options: Mapping[str, Any]) -> str:
        """Name a cell, as in "step-900.pt guidance=1.5"."""
        pairs = zip(self.varied, self.texts(checkpoint, options), strict=True)
        named = (text if each.is_checkpoint else f"{each.name}={text}" for each, text in pairs)
        return " ".join(named) or "the only cell"

    def edges(self, checkpoint: str | None, options: Mapping[str, Any]) -> Iterator[str]:
        """Yield a note for each setting of which the best cell has the lowest or highest value."""
        for each in self.varied:
            place = each.place(checkpoint, options)
            if each.numbers and each.numbers[place] in (min(each.numbers), max(each.numbers)):
                ends = ("earliest", "latest") if each.is_checkpoint else ("lowest", "highest")
                yield (
                    f"The best cell lies on the grid's edge: {each.texts[place]} is the "
                    f"{ends[each.numbers[place] == max(each.numbers)]} {each.name} that was tried. "
                    "Add values beyond it, and the samples so far are reused."
                )
