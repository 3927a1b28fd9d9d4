"""Builds Typer commands from functions that take specs, and lays out their `--help`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from inspect import Parameter, Signature, getdoc, signature
from typing import Annotated, Any

from typer import Argument, Option, Typer
from typer.core import TyperCommand

from fidfleet.config.options import OptionField, OptionSet
from fidfleet.config.validation import as_option

Function = Callable[..., None]


class _Command(TyperCommand):
    """A command whose `--help` groups its options."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """List the parameters under the headings of their specs."""
        sections = defaultdict(list)
        for each in self.get_params(ctx):
            heading = getattr(each, "rich_help_panel", None) or "Options"
            is_argument = each.param_type_name == "argument"
            sections["Arguments" if is_argument else heading].append(each.get_help_record(ctx))
        for heading in sorted(sections, key=lambda heading: heading != "Arguments"):
            with formatter.section(heading):
                formatter.write_dl(sections[heading])


def command_group(help: str | None, commands: Iterable[Function] = ()) -> Typer:
    """A Typer app with plain-text help, and a subcommand named after each function."""
    app = Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    if help:
        app.info.help = help
    for function in commands:
        name = function.__name__.rstrip("_").replace("_", "-")
        app.command(name, cls=_Command)(with_specs(function))
    return app


def with_specs(function: Function) -> Function:
    """Adapt a command for Typer.

    A parameter such as `run: Annotated[RunSpec, RUN.only("store")]` is replaced by the options of
    that `OptionSet`, and the function is called with the parsed spec.
    """
    declared, specs = signature(function).parameters, {}
    parameters: dict[str, Parameter] = {}
    for name, parameter in declared.items():
        marker = getattr(parameter.annotation, "__metadata__", [None])[0]
        if isinstance(marker, OptionSet):
            specs[name] = marker
            parameters |= {each.name: each for each in _parameters(marker)}
        else:
            parameters[name] = parameter.replace(kind=parameter.KEYWORD_ONLY)

    def command(**values: Any) -> None:
        parsed = {name: each.parse(_given(each, values)) for name, each in specs.items()}
        function(**{name: parsed[name] if name in specs else values[name] for name in declared})

    command.__signature__ = Signature(list(parameters.values()))  # type: ignore[attr-defined]
    command.__annotations__ = {name: each.annotation for name, each in parameters.items()}
    # A line with only \b keeps Click from wrapping the paragraph that follows it.
    command.__doc__ = (getdoc(function) or "").replace("\nExample", "\n\b\nExample")
    return command


def _parameters(options: OptionSet[Any]) -> Iterator[Parameter]:
    """Typer takes each value as text, and pydantic then checks it, as it does for Python."""
    for name, each in options.options.items():
        option, flag, text = each.option, as_option(name), _help(each)
        kind: Any = list[str] | None if option.repeat else str | None if option.metavar else bool
        if each.default is True:
            flag, text = f"--no-{flag[2:]}", f"Do not {text[0].lower()}{text[1:]}"
        if name == "samples":
            info = Argument(metavar="SAMPLES", help=text, show_default=False)
        else:
            metavar = option.metavar or None
            info = Option(flag, metavar=metavar, help=text, rich_help_panel=each.heading)
        if option.cli:
            default = None if option.metavar else False
            annotation = Annotated[kind, info]
            yield Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _help(each: OptionField) -> str:
    default = ",".join(each.default) if isinstance(each.default, tuple) else each.default
    has_default = each.option.metavar and default not in (None, "")
    return f"{each.option.help} Default: {default}." if has_default else each.option.help


def _given(options: OptionSet[Any], values: dict[str, Any]) -> dict[str, Any]:
    """The options that were typed. A flag stands for the opposite of its field's default."""
    return {
        name: value if each.option.metavar else not each.default
        for name, each in options.options.items()
        if (value := values.get(name)) not in (None, False, [])
    }
