"""The `fidfleet` command: its subcommands, and how errors end it."""

import atexit
import gc
import logging
import sys
from typing import Annotated

from typer import Exit, Option

from fidfleet.cli import (
    admin,
    analysis,
    board,
    jobs,
    listing,
    nightly,
    reference,
    score,
    services,
    store,
    sweep,
)
from fidfleet.cli.commands import command_group
from fidfleet.cli.output import plain
from fidfleet_storage import VERSION
from fidfleet_storage.errors import FidfleetError

app = command_group(
    "Score image generators by FID, in one process or on a fleet.",
    [
        *(score.score, sweep.sweep, score.metrics, analysis.compare, analysis.report),
        *(listing.list_, jobs.status, jobs.wait, jobs.cancel, jobs.retry),
        *(services.worker, services.orchestrator, services.monitor),
        *(admin.doctor, admin.gpu_check, admin.gc),
    ],
)
app.add_typer(reference.app, name="reference")
app.add_typer(board.app, name="board")
app.add_typer(nightly.app, name="nightly")
app.add_typer(store.app, name="store")
app.add_typer(admin.weights_app, name="weights")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"fidfleet {VERSION}")
        raise Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool, Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Typer takes the options that come before any subcommand from this function."""


def main() -> None:
    """Run the command line. One of our own errors becomes a single line, with no traceback."""
    logging.basicConfig(format="%(message)s")
    for package in ("fidfleet", "fidfleet_workers"):
        logging.getLogger(package).setLevel(logging.INFO)
    atexit.register(gc.freeze)  # spares the last collection, which walks all of torch
    try:
        app(prog_name="fidfleet")
    except FidfleetError as error:
        print(f"Error: {plain(str(error))}", file=sys.stderr)
        sys.exit(error.exit_status)
