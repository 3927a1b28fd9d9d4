"""`fidfleet nightly`: scores new checkpoints, and shows their history."""

import signal
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

from fidfleet.cli import options as o
from fidfleet.cli.commands import command_group, with_specs
from fidfleet.cli.output import plain, print_json, print_output, print_rows
from fidfleet.config.option_sets import RUN
from fidfleet_storage.errors import BadInput, FidfleetError


def nightly(
    context: Context,
    overrides: Annotated[Mapping[str, str], RUN.only("store", "broker").unparsed()],
    once: Annotated[bool, Option("--once", help="Do one pass now, and wait for it.")] = False,
    retry: Annotated[bool, Option("--retry", help="With --once, try failures again.")] = False,
    watch: Annotated[str | None, Option(metavar="NAME", help="Only this watch.")] = None,
    as_json: o.Json = False,
) -> None:
    """Score the new checkpoints of training runs.

    Each [[watch]] table of ./fidfleet.toml describes one run, and its schedule.

    Examples:
      fidfleet nightly
      fidfleet nightly --once --watch dcgan-faces
    """
    if context.invoked_subcommand:
        return
    from fidfleet.nightly.beat import inherited_overrides, run_on_schedule
    from fidfleet.nightly.watch import read_watches
    from fidfleet_workers.runtime.logs import log_as_json

    if once:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it frees its lock
        raise Exit(_once(watch, {**inherited_overrides(), **overrides}, retry, as_json))
    if retry:
        raise BadInput("--retry needs --once.")
    watches = read_watches(watch, overrides)
    log_as_json()
    run_on_schedule(watches, overrides)


def _once(only: str | None, overrides: dict[str, str], retry: bool, as_json: bool) -> int:
    """Run one pass over each watch, print the outcomes and return the exit status."""
    from fidfleet.nightly.beat import schedule_of
    from fidfleet.nightly.outcome import Outcome, exit_status, summarise
    from fidfleet.nightly.passes import run_pass
    from fidfleet.nightly.watch import read_watches

    try:
        watches = read_watches(only, overrides)
        for watch in watches:
            schedule_of(watch.config)
    except FidfleetError as error:
        if as_json:
            print_json(summarise([Outcome(watch="", error=error)]))
        raise
    with redirect_stdout(sys.stderr):
        outcomes = [run_pass(watch, retry) for watch in watches]
    lines = (plain(f"{outcome.watch}: {line}") for outcome in outcomes for line in outcome.lines())
    print_output(as_json, summarise(outcomes), line="\n".join(lines))
    for outcome in outcomes:
        if outcome.error:
            print(plain(f"Error in watch {outcome.watch}: {outcome.error}"), file=sys.stderr)
    return exit_status(outcomes)


def history(
    name: Annotated[str, Argument(help="The watch.")],
    overrides: Annotated[Mapping[str, str], RUN.only("store").unparsed()],
    out: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A .html page or a .csv file. Repeatable.")
    ] = None,
    tensorboard: Annotated[Path | None, Option(metavar="DIR", help="Write events there.")] = None,
    series: Annotated[str | None, Option(metavar="ID", help="An earlier series.")] = None,
    as_json: o.Json = False,
) -> None:
    """Show FID against step, and the best checkpoint.

    Example:
      fidfleet nightly history dcgan-faces --out history.html
    """
    from fidfleet.nightly import history as views
    from fidfleet.nightly.series import best_of, series_ids
    from fidfleet.nightly.watch import store_of
    from fidfleet.workspace import Workspace
    from fidfleet_storage.backends.atomic import atomic_write

    workspace = Workspace.connect(RUN.parse({"store": store_of(name), **overrides}))
    found = views.find_series(workspace.store, name, series)
    points, others = found.points(), sorted({*series_ids(found.store, name)} - {found.id})
    if wrong := [path for path in out or () if path.suffix not in (".html", ".csv")]:
        raise BadInput(f"--out {wrong[0]} must end in .html or .csv.")
    for path in out or ():
        text = views.csv_table(points) if path.suffix == ".csv" else views.page(name, points)
        with atomic_write(path) as temporary:
            temporary.write_bytes(text.encode())
    if tensorboard:
        views.write_tensorboard(tensorboard, points)
    if as_json:
        about = {"watch": name, "series": found.id, "other_series": others}
        print_json(about | {"best": best_of(points), "points": points})
        return
    print(f"{name}, series {found.id}" + (f" (others: {', '.join(others)})" if others else ""))
    print_rows(views.display_rows(points, bands=True))


app = command_group(None, [history])
app.callback(invoke_without_command=True, no_args_is_help=False)(with_specs(nightly))
