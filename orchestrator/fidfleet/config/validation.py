"""Validated types for the values of options, and readable errors for invalid values."""

import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Annotated, Any

from annotated_types import Ge, Gt, Lt, MinLen

from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.labels import TagValue, value_text

NameOf = Callable[[str], str]
"""Maps a field or option to another spelling of it. It is given "" for the request as a whole."""

_FLAGS = {"": "", "n": "-n", "options": "--option", "assets": "--asset", "tags": "--tag"}
_MAX_TAGS, _MAX_NAME, _MAX_TAG_KEY, _MAX_TAG_VALUE = 50, 200, 100, 500
_JOINERS = "\u200c\u200d"  # in emoji and in Persian
_AGE_UNITS = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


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


def parse_pairs(
    value: Any, read: Callable[[str], Any] = str, is_key: Callable[[str], bool] = str.isidentifier
) -> Any:
    """Parse the command line's KEY=VALUE texts into a dict, applying `read` to each value."""
    if not isinstance(value, list):
        return value
    parts = [str(text).partition("=") for text in value]
    pairs = {key: read(text) for key, equals, text in parts if equals and is_key(key)}
    if len(pairs) < len(parts):
        raise ValueError("write each as KEY=VALUE, and give each key once")
    return pairs


def check_json(values: dict[str, Any]) -> dict[str, Any]:
    if json.loads(json.dumps(values, default=lambda other: None)) != values:
        raise ValueError("each value must be text, a number, true, false, None, a list or a dict")
    return values


def _check_range(pair: tuple[float, float]) -> tuple[float, float]:
    if not -math.inf < pair[0] < pair[1] < math.inf:
        raise ValueError("the low end must be below the high end and both finite, as in 0,1")
    return pair


def is_visible(text: str) -> bool:
    """Whether text shows something, and has no line break or other control character."""
    shown = [each for each in text if each not in _JOINERS and unicodedata.category(each) != "Zs"]
    return bool(shown) and "".join(shown).isprintable()  # Zs is the category of spaces


def _check_text(text: str, what: str, limit: int, may_be_blank: bool = False) -> str:
    if len(text) > limit:
        raise ValueError(f"{what} has {len(text):,} characters. Shorten it to {limit}")
    if not (is_visible(text) or (may_be_blank and not text.strip(" "))):
        raise ValueError(f"{what} must be one line of visible text, without control characters")
    return text


def _typed_tag(text: str) -> TagValue:
    """Read a typed tag as a number or a bool only if that loses nothing, unlike 1.10 or 007."""
    if re.search(r",\s*\w+=", text):
        raise ValueError("give each KEY=VALUE a --tag of its own, with no comma between them")
    value = typed_value(text)
    return value if isinstance(value, int | float) and value_text(value) == text else text


def _tag_value(key: str, value: Any) -> TagValue:
    """Convert a tag's value, which may be a NumPy or torch scalar, to plain JSON."""
    if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
        is_single = str(getattr(value, "dtype", "")).endswith("float32")
        value = value.item()
        if is_single:  # 0.1, and not 0.10000000149
            import numpy as np

            value = float(str(np.float32(value)))
    if isinstance(value, Path) or (isinstance(value, float) and not math.isfinite(value)):
        value = str(value)  # JSON has no NaN
    if not isinstance(value, TagValue):
        raise ValueError(f"the value of {key} must be text, one number, True or False")
    text = value if isinstance(value, str) else value_text(value)
    _check_text(text, f"the value of {key}", _MAX_TAG_VALUE, may_be_blank=True)
    return value


def _tags(value: Any) -> dict[str, TagValue]:
    pairs = parse_pairs(value, _typed_tag, is_key=bool)
    if not isinstance(pairs, Mapping):
        raise ValueError('give a dict, as in {"step": 900}')
    if len(pairs) > _MAX_TAGS:
        raise ValueError(f"there are {len(pairs):,}. Give at most {_MAX_TAGS}")
    for key in pairs:
        if not isinstance(key, str) or "=" in key:
            raise ValueError("each key must be text, without = in it")
        _check_text(key, "a key", _MAX_TAG_KEY)
    return {key: _tag_value(key, each) for key, each in pairs.items()}


def _moment(value: Any) -> float:
    """Convert a date, a time or an age to seconds since the epoch. The default zone is local."""
    with suppress(ValueError, OverflowError, OSError):
        if isinstance(value, str):
            if age := re.fullmatch(r"(\d+)([mhdw])", value):
                value = datetime.now() - timedelta(**{_AGE_UNITS[age[2]]: int(age[1])})
            elif value in ("today", "yesterday"):
                value = date.today() - timedelta(days=value == "yesterday")
            else:
                value = datetime.fromisoformat(value)
        if isinstance(value, date):
            exact = value if isinstance(value, datetime) else datetime.combine(value, time())
            return exact.timestamp()
        if isinstance(value, int | float) and math.isfinite(value):
            return value
    raise ValueError("write it as 2026-03-14, 2026-03-14T09:30, today, yesterday, 12h, 7d or 2w")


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
    dict[str, Any], Convert(lambda v: parse_pairs(v, typed_value)), Convert(check_json, after=True)
]
Locations = Annotated[dict[str, Location], Convert(parse_pairs)]
JobName = Annotated[str, Convert(lambda v: _check_text(v, "it", _MAX_NAME), after=True)]
Tags = Annotated[dict[str, TagValue], Convert(_tags)]
Moment = Annotated[float, Convert(_moment)]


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
