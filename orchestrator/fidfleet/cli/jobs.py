"""fidfleet status, wait, cancel and retry."""

import io
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import asdict
from functools import partial
from typing import Annotated

from typer import Argument, Option

import fidfleet
from fidfleet.cli import options as o
from fidfleet.cli.output import plain, print_json, print_paragraph, print_result, print_rows
from fidfleet.config.specs import RunSpec
from fidfleet_storage.records.labels import pairs_text, time_text
from fidfleet_storage.records.result import label_rows

_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def status(
    run: o.StoreAndBroker,
    job: Annotated[str | None, Argument(help="A name or id. Without one, the fleet.")] = None,
    watch: Annotated[bool, Option("--watch", help="Refresh every two seconds.")] = False,
    as_json: o.Json = False,
) -> None:
    """Show the fleet, or one job's progress or result.

    Examples:
      fidfleet status --watch
      fidfleet status 3f9a1c --json
      fidfleet status run-7@step=900
    """
    if job and watch:
        job = _job_id(job, run)
    show = partial(_show_job, job, run, as_json) if job else _fleet_view(run, as_json)
    if not watch:
        show()
        return
    with suppress(KeyboardInterrupt):
        while True:
            with redirect_stdout(io.StringIO()) as screen:
                show()
            print(_CLEAR_SCREEN * sys.stdout.isatty() + screen.getvalue(), flush=True)
            time.sleep(2)


def wait(job: o.Job, run: o.StoreAndBroker, as_json: o.Json = False) -> None:
    """Wait for a job on the fleet, and show its result.

    Example:
      fidfleet wait 3f9a1c
    """
    print_result(fidfleet.wait(job, store=run.store, broker=run.broker), as_json)


def cancel(
    job: o.Job,
    run: o.StoreAndBroker,
    everyone: Annotated[
        bool, Option("--all", help="Withdraw every request for it, other users' too.")
    ] = False,
    as_json: o.Json = False,
) -> None:
    """Stop a job. Its finished shards are kept.

    If it was submitted several times, by other users or to other queues or priorities, only
    your newest request is withdrawn.

    Example:
      fidfleet cancel 3f9a1c
    """
    from fidfleet.run.status import cancel_job
    from fidfleet.workspace import Workspace

    job = _job_id(job, run)
    if others := cancel_job(Workspace.connect(run), job, everyone):
        left = f"{others} other request{'s' * (others > 1)}"
        print(f"Job {job} goes on for {left}. To stop it for all, add --all.", file=sys.stderr)
    _show_job(job, run, as_json)


def retry(job: o.Job, run: o.StoreAndBroker, as_json: o.Json = False) -> None:
    """Open a failed or cancelled job again.

    Example:
      fidfleet retry 3f9a1c
    """
    job = _job_id(job, run)
    fidfleet.retry(job, store=run.store)
    _show_job(job, run, as_json)


def _job_id(name: str, run: RunSpec) -> str:
    """Look a name up once, for a command of several steps, since it may move to a newer job."""
    from fidfleet.results.lookup import find_job_id
    from fidfleet.workspace import Workspace

    return find_job_id(Workspace.connect(run).store, name)


def _show_job(job: str, run: RunSpec, as_json: bool) -> None:
    found = fidfleet.status(job, store=run.store, broker=run.broker)
    if as_json:
        fields = asdict(found)
        result = fields.pop("result") or {}
        print_json(fields | result)
        return
    if found.result:
        print_result(found.result)
        if found.result.superseded and found.message != found.result.superseded.reason:
            print_paragraph(str(found.message))
    else:
        done = found.progress
        print(
            f"Job {found.job}: {found.state}, {done.shards_done:,} of {done.shards_total:,} shards "
            f"({done.images_done:,} of {done.images_total:,} images)"
        )
        if found.message:
            print_paragraph(found.message)
        options = [("options", pairs_text(found.options))] if found.options else []
        print_rows([*options, *label_rows(found.name, found.tags, found.time)])
    for label in found.other_labels:
        print(plain(f"Also scored as {label}, on {time_text(label.time)}"))


def _fleet_view(run: RunSpec, as_json: bool) -> Callable[[], None]:
    """A function that shows the fleet's present state, reusing what its last call has read."""
    from fidfleet.monitor.snapshot import FleetObserver
    from fidfleet.monitor.tables import age_note, sections
    from fidfleet.workspace import Workspace

    observer = FleetObserver(Workspace(run))

    def show() -> None:
        snapshot = observer.snapshot()
        if as_json:
            print_json(snapshot)
            return
        for line in [f"Problem: {problem}" for problem in snapshot.problems] or ["Healthy."]:
            print_paragraph(line)
        if note := age_note(snapshot):
            print_paragraph(note)
        for title, rows in sections(snapshot).items():
            print(f"\n{title}")
            print_rows([[rows]] if isinstance(rows, str) else rows)

    return show
