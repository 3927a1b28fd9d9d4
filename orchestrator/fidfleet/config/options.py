"""Turns the fields of a spec into the flat options that users give.

A field is an option if it is annotated with `Option`. The command line, the Python keywords,
watches and manifests are all made from `OptionSet`s, so none of them lists the options again.
Nothing here imports pydantic until values are parsed, which keeps `--help` quick.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any, Generic, TypeVar, get_type_hints

from fidfleet.config.validation import NameOf, as_option, validating
from fidfleet_storage.errors import unknown
from fidfleet_storage.formats.documents import from_json

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., object])
Builder = Callable[[Mapping[str, Any], NameOf], T]
"""Builds a spec from the given options, by public name, and the `name_of` for error messages."""


@dataclass(frozen=True)
class Option:
    """Marks a field of a spec as an option, as in `Annotated[int, Option("N", "How many.")]`.

    Attributes:
        metavar: The placeholder for its value in `--help`. Empty for a flag, which takes no value.
        help: Shown by `--help`, and in the docstrings of the Python functions.
        repeat: Whether the command line takes it several times.
        cli: False for an option that only Python offers.
    """

    metavar: str
    help: str
    repeat: bool = False
    cli: bool = True


@dataclass(frozen=True)
class OptionField:
    """An option together with the field that it fills, and its heading in `--help`."""

    option: Option
    field: str
    type: Any
    default: object
    heading: str


@dataclass(frozen=True, eq=False)
class OptionSet(Generic[T]):
    """A group of options by public name, and the function that builds a spec from them."""

    options: Mapping[str, OptionField]
    build: Builder[T]

    def parse(self, values: Mapping[str, object], name_of: NameOf = as_option) -> T:
        """Check the values of these options, and return their spec.

        Args:
            values: The values by public name. None means "not given". Unknown names are ignored.
            name_of: Given an option's name, returns how an error message should refer to it.
        """
        given = {name: values[name] for name in self.options if values.get(name) is not None}
        return self.build(given, name_of)

    def only(self, *names: str) -> "OptionSet[T]":
        """Return a set with only the named options. The spec's other fields keep defaults."""
        return replace(self, options={name: self.options[name] for name in names})

    def without(self, *names: str) -> "OptionSet[T]":
        """Return a set with all but the named options."""
        return self.only(*(name for name in self.options if name not in names))

    def unparsed(self) -> "OptionSet[Mapping[str, Any]]":
        """Return a set whose `parse` gives the non-empty raw values, for a caller to add to."""
        return OptionSet(self.options, lambda given, _: {k: v for k, v in given.items() if v != ""})


def options_of(spec: type[T], heading: str, public_name: NameOf = str) -> OptionSet[T]:
    """Collect the options that a spec declares with `Option` annotations.

    Args:
        spec: A dataclass.
        heading: The section of `--help` that lists them.
        public_name: Given the name of a field, returns the name of its option.
    """
    hints, options = get_type_hints(spec, include_extras=True), {}
    for each in fields(spec):  # type: ignore[arg-type]
        hint, default = hints[each.name], None if each.default is MISSING else each.default
        for option in (m for m in getattr(hint, "__metadata__", ()) if isinstance(m, Option)):
            declared = OptionField(option, each.name, hint.__origin__, default, heading)
            options[public_name(each.name)] = declared

    def build(given: Mapping[str, Any], name_of: NameOf) -> T:
        with validating(lambda field: name_of(field and public_name(field))):
            return from_json(spec, {options[name].field: value for name, value in given.items()})

    return OptionSet(options, build)


def combined(build: Builder[T], *parts: OptionSet[Any]) -> OptionSet[T]:
    """Merge `parts` into one set that uses `build`. If a name repeats, the first part's wins."""
    options: dict[str, OptionField] = {}
    for part in parts:
        options |= {name: each for name, each in part.options.items() if name not in options}
    return OptionSet(options, build)


def with_keywords(*sets: OptionSet[Any]) -> Callable[[F], F]:
    """Decorate a function that takes `**options`, so that `help()` shows those of `sets`."""

    def decorate(function: F) -> F:
        signature, lines = inspect.signature(function), []
        named = [
            each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD
        ]
        options = {name: each for part in sets for name, each in part.options.items()}
        for name in sorted(options, key=lambda name: name not in signature.parameters):
            lines.append(f"    {name}: {options[name].option.help}")
            if name not in signature.parameters:
                keyword = inspect.Parameter.KEYWORD_ONLY
                named.append(inspect.Parameter(name, keyword, default=options[name].default))
        function.__signature__ = signature.replace(parameters=named)  # type: ignore[attr-defined]
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Args:", *lines])
        return function

    return decorate


def check_keywords(given: Mapping[str, object], *sets: OptionSet[Any]) -> None:
    """Refuse a Python keyword that is in none of the `sets`, and suggest the closest."""
    names = {name for each in sets for name in each.options}
    for name in given.keys() - names:
        raise unknown("option", name, names)
