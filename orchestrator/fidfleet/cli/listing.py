"""fidfleet list."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from fidfleet.cli import options as o
from fidfleet.cli.output import plain, print_json, print_output, print_paragraph, print_rows
from fidfleet.config.option_sets import LIST
from fidfleet.config.specs import ListSpec
from fidfleet_storage.errors import BadInput

if TYPE_CHECKING:
    from fidfleet.results.listing import JobList

_SCREEN_LIMIT = 50
_STATES_TO_EXPLAIN = ("failed", "superseded", "unreadable")


def list_(
    wanted: Annotated[ListSpec, LIST],
    run: o.Store,
    every: Annotated[bool, Option("--all", help="Show every job that matches.")] = False,
    out: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Write a .csv, .md or .tex table. Repeatable."),
    ] = None,
    as_json: o.Json = False,
) -> None:
    """List jobs and their scores, newest first.

    Examples:
      fidfleet list --name 'run-*' --tag ema=true --since 7d
      fidfleet list --name run-7 --state done --out scores.tex
    """
    from fidfleet.cli import job_tables
    from fidfleet.results.listing import list_jobs
    from fidfleet.workspace import Workspace
    from fidfleet_storage.backends.atomic import atomic_write

    formats = {
        ".csv": job_tables.csv_table,
        ".md": job_tables.markdown_table,
        ".tex": job_tables.latex_table,
    }
    if wrong := [path for path in out or () if path.suffix.lower() not in formats]:
        raise BadInput(f"--out {wrong[0]} must end in .csv, .md or .tex.")
    if every and wanted.limit:
        raise BadInput("Give either --all or --limit, and not both.")
    if not (every or out or wanted.limit):
        wanted = replace(wanted, limit=_SCREEN_LIMIT)
    # Unlike `connect`, this writes nothing, so it also works on a store that is read-only.
    store = Workspace(run).store
    found = list_jobs(store, wanted)
    for path in out or ():
        with atomic_write(path) as temporary:
            temporary.write_bytes(formats[path.suffix.lower()](found.jobs).encode())
    if out:
        count = f"{len(found.jobs):,} job{'s' * (len(found.jobs) != 1)}"
        print_output(as_json, found, line="\n".join(f"Wrote {count} to {path}" for path in out))
    elif as_json:
        print_json(found)
    elif found.jobs:
        _show(found)
    else:
        is_filtered = replace(wanted, limit=None) != ListSpec()
        print(plain(f"There is no {'such ' * is_filtered}job in the store {store.url}."))
    if found.more:
        note = f"These are the newest {len(found.jobs):,}. For more, give --limit N or --all."
        print(note, file=sys.stderr)


def _show(found: "JobList") -> None:
    from fidfleet.cli.job_tables import screen_table

    rows, shared = screen_table(found.jobs)
    print_rows(rows)
    print("", *map(plain, shared), sep="\n")
    for job in found.jobs:
        if job.state in _STATES_TO_EXPLAIN:
            print_paragraph(f"{job.job}: {job.message}")
