"""Types for what users type, and one message for whatever is wrong with it."""

import json
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, FiniteFloat, ValidationError

from fidfleet_storage.errors import BadInput


def _split(value: Any) -> Any:
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        value = ",".join(value)  # an option that was given several times
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return value


def _rising(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] >= pair[1]:
        raise ValueError("the low end must be below the high end, as in 0,1")
    return pair


Count = Annotated[int, Field(gt=0)]
Seed = Annotated[int, Field(ge=0, lt=2**64)]
Location = Annotated[str, BeforeValidator(lambda v: str(v) if isinstance(v, Path) else v)]
Names = Annotated[
    tuple[str, ...],
    BeforeValidator(_split),
    AfterValidator(lambda names: tuple(dict.fromkeys(names))),
    Field(min_length=1),
]
Patterns = Annotated[
    tuple[Annotated[str, Field(min_length=1)], ...],
    BeforeValidator(lambda v: [v] if isinstance(v, str) else v or ()),
]
Range = Annotated[tuple[FiniteFloat, FiniteFloat], BeforeValidator(_split), AfterValidator(_rising)]


def typed_value(text: str) -> Any:
    """A generator's option: JSON, or Python's True, False and None, or else text."""
    try:
        spelled = text.lower() if text.lower() in ("true", "false") else text
        return None if text == "None" else json.loads(spelled, parse_constant=str)
    except ValueError:
        return text


def as_option(field: str) -> str:
    return {"": "", "n": "-n"}.get(field, f"--{field.replace('_', '-')}")


@contextmanager
def validating(name_of: Callable[[str], str]) -> Iterator[None]:
    """Turn pydantic's report into a message. It never quotes a value, which may be secret.

    `name_of` is given a field, or "" for a fault in their combination.
    """
    try:
        yield
    except ValidationError as error:
        problems = (
            f"{name_of(str(problem['loc'][0]) if problem['loc'] else '') or 'The request'}: "
            + problem["msg"].removeprefix("Value error, ").rstrip(".")
            for problem in error.errors()
        )
        raise BadInput("; ".join(problems) + ".") from None


def read_text(path: Path) -> str:
    """A text file of the user's: UTF-8, with or without a byte order mark."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        if "\0" not in text:  # as UTF-16 without a mark would have
            return text
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError:
        pass
    raise BadInput(f"{path} is not UTF-8 text. Save it again as UTF-8.")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise BadInput(f"{path} is not valid TOML: {error}. Mend that line.") from error
