"""Validated types for the values of options, and readable errors for invalid values."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from annotated_types import Ge, Gt, Lt, MinLen

from fidfleet_storage.errors import BadInput

NameOf = Callable[[str], str]
"""Maps a field or option to another spelling of it. It is given "" for the request as a whole."""

_FLAGS = {"": "", "n": "-n", "options": "--option", "assets": "--asset"}


@dataclass(frozen=True)
class Convert:
    """An annotation that has pydantic apply `function` before its own check, or `after` it.

    pydantic's `BeforeValidator` and `AfterValidator` do this too, but are slow to import.
    """

    function: Callable[[Any], Any]
    after: bool = False

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic import AfterValidator, BeforeValidator

        validator = (AfterValidator if self.after else BeforeValidator)(self.function)
        return validator.__get_pydantic_core_schema__(source, handler)


def typed_value(text: str) -> Any:
    """Read a generator's option as JSON, or as Python's True, False or None, or else as text."""
    try:
        spelled = text.lower() if text.lower() in ("true", "false") else text
        return None if text == "None" else json.loads(spelled, parse_constant=str)
    except ValueError:
        return text


def _split(value: Any) -> Any:
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        value = ",".join(value)  # an option that was given several times
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return value


def _pairs(value: Any, read: Callable[[str], Any] = str) -> Any:
    """Parse the command line's KEY=VALUE texts into a dict, applying `read` to each value."""
    if not isinstance(value, list):
        return value
    parts = [str(text).partition("=") for text in value]
    pairs = {key: read(text) for key, equals, text in parts if equals and key.isidentifier()}
    if len(pairs) < len(parts):
        raise ValueError("write each as KEY=VALUE, and give each key once")
    return pairs


def _check_json(values: dict[str, Any]) -> dict[str, Any]:
    if json.loads(json.dumps(values, default=lambda other: None)) != values:
        raise ValueError("each value must be text, a number, true, false, None, a list or a dict")
    return values


def _check_range(pair: tuple[float, float]) -> tuple[float, float]:
    if not -math.inf < pair[0] < pair[1] < math.inf:
        raise ValueError("the low end must be below the high end and both finite, as in 0,1")
    return pair


Count = Annotated[int, Gt(0)]
Seed = Annotated[int, Ge(0), Lt(2**64)]
Location = Annotated[str, Convert(lambda v: str(v) if isinstance(v, Path) else v)]
Names = Annotated[
    tuple[str, ...], MinLen(1), Convert(_split), Convert(lambda v: tuple(dict.fromkeys(v)), True)
]
Patterns = Annotated[
    tuple[Annotated[str, MinLen(1)], ...], Convert(lambda v: [v] if isinstance(v, str) else v)
]
Range = Annotated[tuple[float, float], Convert(_split), Convert(_check_range, after=True)]
Keywords = Annotated[
    dict[str, Any], Convert(lambda v: _pairs(v, typed_value)), Convert(_check_json, after=True)
]
Locations = Annotated[dict[str, Location], Convert(_pairs)]


def as_option(name: str) -> str:
    """Return an option's command-line spelling, such as --batch-size for batch_size."""
    return _FLAGS.get(name, f"--{name.replace('_', '-')}")


@contextmanager
def validating(name_of: NameOf) -> Iterator[None]:
    """Turn pydantic's errors inside the block into one `BadInput`.

    The message names each field through `name_of`. It never quotes a value, which may be secret.
    """
    from pydantic import ValidationError

    try:
        yield
    except ValidationError as error:
        problems = (
            f"{name_of(str(problem['loc'][0]) if problem['loc'] else '') or 'The request'}: "
            + problem["msg"].removeprefix("Value error, ").replace("Field r", "it is r").rstrip(".")
            for problem in error.errors()
        )
        raise BadInput("; ".join(problems) + ".") from None
