"""The `fidfleet` command, and how it ends."""

import logging
import sys
from collections.abc import Callable
from typing import Annotated

from typer import Exit, Option, Typer

from fidfleet.cli import (
    analysis,
    board,
    jobs,
    nightly,
    operations,
    reference,
    score,
    services,
    store,
    weights,
)
from fidfleet.cli.output import plain
from fidfleet_storage import VERSION
from fidfleet_storage.errors import FidfleetError

app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"fidfleet {VERSION}")
        raise Exit


@app.callback()
def _top(
    version: Annotated[
        bool, Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Score image generators by FID, in one process or on a fleet."""


_SCORING, _JOBS, _FLEET = "Scoring", "Jobs", "Running a fleet"
_COMMANDS: dict[str, list[Callable[..., None]]] = {
    _SCORING: [score.score, analysis.compare, analysis.report],
    _JOBS: [jobs.status, jobs.wait, jobs.cancel, jobs.retry],
    _FLEET: [
        services.worker,
        services.orchestrator,
        operations.monitor,
        operations.doctor,
        operations.gc,
    ],
}
for _panel, _commands in _COMMANDS.items():
    for _command in _commands:
        app.command(rich_help_panel=_panel)(_command)
app.add_typer(reference.app, name="reference", rich_help_panel=_SCORING)
app.add_typer(board.app, name="board", rich_help_panel=_SCORING)
app.add_typer(nightly.app, name="nightly", rich_help_panel=_SCORING)
app.add_typer(store.app, name="store", rich_help_panel=_FLEET)
app.add_typer(weights.app, name="weights", rich_help_panel=_FLEET)


def main() -> None:
    logging.basicConfig(format="%(message)s")
    for package in ("fidfleet", "fidfleet_workers"):
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        app(prog_name="fidfleet")
    except FidfleetError as error:
        print(f"Error: {plain(str(error))}", file=sys.stderr)
        sys.exit(error.exit_status)
