"""The options that a sweep has beyond those of `score`."""

import json
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from os import PathLike
from typing import Annotated, Any

from fidfleet.config import option_sets as sets
from fidfleet.config import validation as v
from fidfleet.config.options import Option, combined, options_of
from fidfleet.config.specs import ScoreSpec
from fidfleet_storage.errors import BadInput


@dataclass(frozen=True)
class Tolerance:
    """A difference in FID that does not matter: `amount` itself, or that percentage of the FID."""

    amount: float
    is_percentage: bool

    def at(self, fid: float) -> float:
        """Return the difference that does not matter beside a score of `fid`."""
        return self.amount / 100 * fid if self.is_percentage else self.amount

    def __str__(self) -> str:
        return f"{self.amount:g}{'%' * self.is_percentage}"


def _tolerance(value: object) -> Tolerance:
    text = str(value).strip()
    with suppress(ValueError):
        if 0 <= (amount := float(text.removesuffix("%"))) < math.inf:
            return Tolerance(amount, text.endswith("%"))
    raise ValueError("give a difference in FID such as 0.05, or a percentage such as 1%")


def _values(text: str) -> list[Any]:
    """Split A,B,C at its commas, except those inside JSON's quotes and brackets."""
    with suppress(ValueError):
        return list(json.loads(f"[{text}]", parse_constant=str))
    if not all(parts := [part.strip() for part in text.split(",")]):
        raise ValueError("a value is empty. Write KEY=A,B,C, with no space after a comma")
    return [v.typed_value(part) for part in parts]


def _grid(given: Any) -> dict[str, list[Any]]:
    pairs = v.parse_pairs(given, _values)
    if not isinstance(pairs, Mapping):
        raise ValueError('give a dict, as in {"guidance": [1, 2, 3]}')
    grid = {}
    for key, values in pairs.items():
        values = values.tolist() if hasattr(values, "tolist") else values  # from NumPy or torch
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise ValueError(f"give {key} a list of values")
        grid[key] = list(values)
        if not grid[key]:
            raise ValueError(f"{key} has no values")
        kinds = [(isinstance(each, bool), each) for each in grid[key]]
        for place, kind in enumerate(kinds):
            if kind in kinds[:place]:
                raise ValueError(f"{key} has a value twice")
    return v.check_json(grid)


DEFAULT_TOLERANCE = Tolerance(1, is_percentage=True)
GivenTolerance = Annotated[Tolerance, v.Convert(_tolerance)]
_Locations = Annotated[
    tuple[v.Location, ...], v.Convert(lambda x: [x] if isinstance(x, str | PathLike) else x)
]


@dataclass(frozen=True, kw_only=True)
class SearchSpec:
    """What a sweep tries in all combinations, how it chooses, and where it writes the outcome."""

    checkpoint: Annotated[
        _Locations, Option("PATH", "A checkpoint, or a quoted pattern of them.", repeat=True)
    ] = ()
    grid: Annotated[
        Annotated[dict[str, list[Any]], v.Convert(_grid)],
        Option("KEY=A,B,C", "The values to try for an option of the generator.", repeat=True),
    ] = field(default_factory=dict)
    tolerance: Annotated[
        GivenTolerance, Option("FID", "A difference that does not matter, such as 0.05 or 2%.")
    ] = DEFAULT_TOLERANCE
    budget: Annotated[v.Count | None, Option("N", "The most samples to use in all.")] = None
    exhaustive: Annotated[bool, Option("", "Score every cell at the full count.")] = False
    confirm: Annotated[bool, Option("", "Score the winner again, on the next seed.")] = False
    out: Annotated[
        _Locations, Option("FILE", "Write a .html page or a .csv table.", repeat=True)
    ] = ()


@dataclass(frozen=True)
class SweepSpec:
    """One whole request for a sweep. `score` is what all its cells share, with no checkpoint."""

    search: SearchSpec
    score: ScoreSpec


_SEARCH = options_of(SearchSpec, "Sweep")
_SHARED = sets.SCORE.without(
    *sets.FILES_ONLY, "checkpoint", "forecast", "save_samples", "recompute"
)


def _build(given: Mapping[str, Any], name_of: v.NameOf) -> SweepSpec:
    if "generator" not in given:
        raise BadInput("A sweep needs --generator. To rank sets of files, score each of them.")
    return SweepSpec(_SEARCH.parse(given, name_of), _SHARED.parse(given, name_of))


SWEEP = combined(_build, _SEARCH, _SHARED)
