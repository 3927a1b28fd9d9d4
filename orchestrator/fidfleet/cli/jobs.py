"""fidfleet status, wait, cancel and retry."""

import io
import sys
import time
from contextlib import redirect_stdout, suppress
from dataclasses import asdict
from functools import partial
from typing import Annotated

from typer import Argument, Option

from fidfleet.cli import options as o
from fidfleet.cli.operations import fleet_view
from fidfleet.cli.output import print_json, print_paragraph, print_result

_CLEAR = "\x1b[H\x1b[2J"


def status(
    job: Annotated[
        str | None, Argument(help="Without one, the whole fleet.", show_default=False)
    ] = None,
    watch: Annotated[bool, Option("--watch", help="Show it anew every two seconds.")] = False,
    store: o.Store = None,
    broker: o.Broker = None,
    as_json: o.Json = False,
) -> None:
    """Show the fleet, or one job's progress or result."""
    show = (
        partial(_show_job, job, store, broker, as_json)
        if job
        else fleet_view(store, broker, as_json)
    )
    if not watch:
        show()
        return
    with suppress(KeyboardInterrupt):
        while True:
            with redirect_stdout(io.StringIO()) as screen:
                show()
            print(_CLEAR * sys.stdout.isatty() + screen.getvalue(), flush=True)
            time.sleep(2)


def _show_job(job: str, store: str | None, broker: str | None, as_json: bool) -> None:
    from fidfleet import api

    found = api.status(job, store=store, broker=broker)
    if as_json:
        fields = asdict(found)
        result = fields.pop("result") or {}
        print_json(fields | result)
    elif found.result:
        print_result(found.result)
    else:
        done = found.progress
        print(
            f"Job {found.job}: {found.state}, {done.shards_done:,} of {done.shards_total:,} shards "
            f"({done.images_done:,} of {done.images_total:,} images)"
        )
        if found.message:
            print_paragraph(found.message)


def wait(
    job: o.Job, store: o.Store = None, broker: o.Broker = None, as_json: o.Json = False
) -> None:
    """Wait for a job on the fleet, and show its result."""
    from fidfleet import api

    result = api.wait(job, store=store, broker=broker)
    print_result(result, as_json)


def cancel(
    job: o.Job, store: o.Store = None, broker: o.Broker = None, as_json: o.Json = False
) -> None:
    """Stop a job. Its finished shards are kept."""
    from fidfleet import api

    api.cancel(job, store=store)
    _show_job(job, store, broker, as_json)


def retry(
    job: o.Job, store: o.Store = None, broker: o.Broker = None, as_json: o.Json = False
) -> None:
    """Open a failed or cancelled job again."""
    from fidfleet import api

    api.retry(job, store=store)
    _show_job(job, store, broker, as_json)
