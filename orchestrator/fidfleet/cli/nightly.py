"""fidfleet nightly."""

import signal
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

from fidfleet.cli import options as o
from fidfleet.cli.commands import command_group, with_specs
from fidfleet.cli.output import plain, print_json, print_rows
from fidfleet.config.option_sets import RUN
from fidfleet_storage.errors import BadInput, FidfleetError


def nightly(
    context: Context,
    place: Annotated[Mapping[str, str], RUN.only("store", "broker").unparsed()],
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
    from fidfleet.nightly.beat import inherited_place, run_on_schedule
    from fidfleet.nightly.watch import read_watches
    from fidfleet_workers.runtime.logs import log_as_json

    if once:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its lock is released
        raise Exit(_once(watch, {**inherited_place(), **place}, retry, as_json))
    if retry:
        raise BadInput("--retry needs --once.")
    watches = read_watches(watch, place)
    log_as_json()
    run_on_schedule(watches, place)


def _once(only: str | None, place: dict[str, str], retry: bool, as_json: bool) -> int:
    from fidfleet.nightly.beat import schedule_of
    from fidfleet.nightly.passes import describe_point, run_pass
    from fidfleet.nightly.watch import read_watches

    try:
        watches = read_watches(only, place)
        for watch in watches:
            schedule_of(watch.config)
    except FidfleetError as error:
        if as_json:
            print_json(
                {"scored": [], "failed": [], "waiting": [], "stale": {}, "errors": {"": str(error)}}
            )
        raise
    with redirect_stdout(sys.stderr):
        outcomes = [run_pass(watch, retry) for watch in watches]
    points = [(outcome.watch, point) for outcome in outcomes for point in outcome.points]
    errors = {outcome.watch: outcome.error for outcome in outcomes if outcome.error}
    if as_json:
        listed = [
            {"watch": name, **asdict(p), "regression": bool(p.worse_than)} for name, p in points
        ]
        print_json(
            {
                "scored": [point for point in listed if not point["error"]],
                "failed": [point for point in listed if point["error"]],
                "waiting": [location for outcome in outcomes for location in outcome.waiting],
                "stale": {outcome.watch: outcome.stale for outcome in outcomes if outcome.stale},
                "errors": {name: str(error) for name, error in errors.items()},
            }
        )
    for outcome in () if as_json else outcomes:
        waiting = (f"{location} is still being written." for location in outcome.waiting)
        lines = [*map(describe_point, outcome.points), *waiting, *filter(None, [outcome.stale])]
        for line in lines or ["nothing new."] * (not outcome.error):
            print(plain(f"{outcome.watch}: {line}"))
    for name, failure in errors.items():
        print(plain(f"Error in watch {name}: {failure}"), file=sys.stderr)
    if any(point.worse_than for _, point in points):
        return 3
    return max([0, *(e.exit_status for e in errors.values()), *(1 for _, p in points if p.error)])


def history(
    name: Annotated[str, Argument(help="The watch.")],
    place: Annotated[Mapping[str, str], RUN.only("store").unparsed()],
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
    from fidfleet.nightly.series import series_ids
    from fidfleet.nightly.watch import store_of
    from fidfleet.workspace import Workspace
    from fidfleet_storage.backends.atomic import replacing

    workspace = Workspace.connect(RUN.parse({"store": store_of(name), **place}))
    found = views.find_series(workspace.store, name, series)
    points, others = found.points(), sorted({*series_ids(found.store, name)} - {found.id})
    for path in out or ():
        if path.suffix not in (".html", ".csv"):
            raise BadInput(f"--out {path} must end in .html or .csv.")
        text = views.csv_table(points) if path.suffix == ".csv" else views.page(name, points)
        with replacing(path) as draft:
            draft.write_bytes(text.encode())
    if tensorboard:
        views.write_tensorboard(tensorboard, points)
    if as_json:
        print_json(
            {
                "watch": name,
                "series": found.id,
                "other_series": others,
                "best": views.best_of(points),
                "points": points,
            }
        )
        return
    print(f"{name}, series {found.id}" + f" (others: {', '.join(others)})" * bool(others))
    print_rows(views.for_people(points, bands=True))


app = command_group(None, [history])
app.callback(invoke_without_command=True, no_args_is_help=False)(with_specs(nightly))
