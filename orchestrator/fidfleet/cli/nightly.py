"""fidfleet nightly."""

import signal
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option, Typer

from fidfleet.cli import options as o
from fidfleet.cli.output import plain, print_json, print_rows
from fidfleet_storage.errors import BadInput, FidfleetError

app = Typer()


@app.callback(invoke_without_command=True)
def nightly(
    context: Context,
    once: Annotated[bool, Option("--once", help="Do one pass now, and wait for it.")] = False,
    retry: Annotated[bool, Option("--retry", help="With --once, try failures again.")] = False,
    watch: Annotated[str | None, Option(metavar="NAME", help="Only this watch.")] = None,
    store: o.Store = None,
    broker: o.Broker = None,
    as_json: o.Json = False,
) -> None:
    """Score the new checkpoints of the watches in fidfleet.toml, on their schedules."""
    if context.invoked_subcommand:
        return
    from fidfleet.nightly.beat import inherited_place, run_on_schedule
    from fidfleet.nightly.watch import read_watches
    from fidfleet_workers.runtime.logs import log_as_json

    place = {name: value for name, value in (("store", store), ("broker", broker)) if value}
    if once:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its lock is let go
        raise Exit(_once(watch, inherited_place() | place, retry, as_json))
    if retry:
        raise BadInput("--retry needs --once.")
    watches = read_watches(watch)
    log_as_json()
    run_on_schedule(watches, place)


def _once(only: str | None, place: dict[str, str], retry: bool, as_json: bool) -> int:
    from fidfleet.nightly.beat import schedule_of
    from fidfleet.nightly.passes import describe_point, run_pass
    from fidfleet.nightly.watch import read_watches

    try:
        watches = read_watches(only)
        for watch in watches:
            schedule_of(watch.routine)
    except FidfleetError as error:
        if as_json:
            print_json(
                {"scored": [], "failed": [], "waiting": [], "stale": {}, "errors": {"": str(error)}}
            )
        raise
    with redirect_stdout(sys.stderr):
        outcomes = [run_pass(watch, place, retry) for watch in watches]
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


@app.command()
def history(
    name: Annotated[str, Argument(help="The watch.")],
    out: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A .html page or a .csv file. Repeatable.")
    ] = None,
    tensorboard: Annotated[Path | None, Option(metavar="DIR", help="Write events there.")] = None,
    series: Annotated[str | None, Option(metavar="ID", help="An earlier series.")] = None,
    store: o.Store = None,
    as_json: o.Json = False,
) -> None:
    """Show FID against step, and the best checkpoint."""
    from fidfleet.nightly import history as views
    from fidfleet.nightly.series import series_ids
    from fidfleet.nightly.watch import store_of
    from fidfleet.run.saving import replacing
    from fidfleet.workspace import Workspace

    found = views.find_series(
        Workspace.connect({"store": store or store_of(name)}).store, name, series
    )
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
