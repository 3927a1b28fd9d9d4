"""`fidfleet board`: creates, fills and publishes leaderboards."""

import sys
import time
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from fidfleet.cli import options as o
from fidfleet.cli.commands import command_group
from fidfleet.cli.output import plain, print_json, print_output, print_paragraph, print_rows
from fidfleet.config.option_sets import ENTRY, MEASURE, OUTPUTS, REFERENCE, RUN, SAMPLING
from fidfleet.config.specs import FileSpec, MeasureSpec, OutputSpec, RunSpec, SamplingSpec
from fidfleet.config.validation import as_option
from fidfleet_storage.errors import BadInput, Unreadable

if TYPE_CHECKING:
    from fidfleet.leaderboard.board import Board
    from fidfleet.leaderboard.standings import Standing

Name = Annotated[str, Argument(help="The board.")]
EntryName = Annotated[str, Argument(metavar="ENTRY", help="The entry's name.")]


def create(
    name: Name,
    sampling: Annotated[SamplingSpec, SAMPLING],
    reference: Annotated[FileSpec, REFERENCE],
    measure: Annotated[MeasureSpec, MEASURE],
    run: Annotated[RunSpec, RUN.only("store", "shard_size")],
    resolution: Annotated[
        str | None, Option(metavar="SIZE", help="Required size, such as 256. Default: any.")
    ] = None,
    copy_limit: Annotated[
        float, Option(metavar="SHARE", min=0, max=1, help="Flag an entry with more near-copies.")
    ] = 0.02,
    allow_generator: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A generator that entries may use. Default: the built-ins."),
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Create a board. Its rules cannot change later.

    Example:
      fidfleet board create faces --reference celeba -n 50000 --resolution 64
    """
    from fidfleet.leaderboard.rules import EntryLimits, create_board
    from fidfleet.plan.stager import open_stager

    limits = EntryLimits(resolution, allow_generator or (), copy_limit)
    with open_stager(run, check_broker=False) as stager:
        board = create_board(name, sampling, reference, measure, limits, stager)
    _show(board, [], as_json)


def submit(
    board_name: Annotated[str, Argument(metavar="NAME", help="The board.")],
    source: Annotated[Mapping[str, Any], ENTRY.unparsed()],
    run: Annotated[RunSpec, RUN.only("store", "broker", "device", "batch_size")],
    outputs: Annotated[OutputSpec, OUTPUTS.only("recompute")],
    name: Annotated[str | None, Option(metavar="ENTRY", help="The entry's name.")] = None,
    team: Annotated[str | None, Option(metavar="TEXT", help="Who made it.")] = None,
    link: Annotated[str | None, Option(metavar="URL", help="Its paper or code.")] = None,
    notes: Annotated[str | None, Option(metavar="TEXT", help="Shown under its name.")] = None,
    manifest: Annotated[
        Path | None, Option(metavar="FILE", help="Many entries, as CSV or TOML.")
    ] = None,
    allow_source: Annotated[
        list[str] | None,
        Option(metavar="PLACE", help="A further folder, S3 prefix or hf://OWNER that it may read."),
    ] = None,
    detach: o.Detach = False,
    as_json: o.Json = False,
) -> None:
    """Score an entry, or a manifest, under the board's rules.

    Examples:
      fidfleet board submit faces samples/ --name "Small VAE" --team Vision
      fidfleet board submit faces --manifest entries.csv
    """
    from fidfleet.leaderboard.board import Board, entry_id
    from fidfleet.leaderboard.entry import parse_entry
    from fidfleet.leaderboard.manifest import read_manifest
    from fidfleet.leaderboard.standings import standings
    from fidfleet.leaderboard.submission import submit_entries
    from fidfleet.plan.stager import open_stager
    from fidfleet_workers.sources.allowlist import AllowedSources

    about = dict(name=name, team=team, link=link, notes=notes)
    given = {key: value for key, value in {**about, **source}.items() if value}
    if manifest and given:
        raise BadInput("A manifest describes its entries itself. Leave out the other options.")
    if manifest:
        entries, refusals = read_manifest(manifest)
    else:
        entries, refusals = [parse_entry(given, as_option)], {}
    implicit = (str(manifest.absolute().parent),) if manifest else entries[0].implicit_sources()
    allowed = AllowedSources((*implicit, *(allow_source or ())))
    with open_stager(run) as stager, redirect_stdout(sys.stderr):
        if detach:
            stager.workspace.check_broker()
        board = Board.open(stager.store, board_name)
        refusals |= submit_entries(board, entries, allowed, not detach, outputs.recompute, stager)
    if refusals and not manifest:
        raise next(iter(refusals.values()))
    accepted = {entry_id(e.about.name) for e in entries if e.about.name not in refusals}
    shown = [entry for entry in standings(board) if entry_id(entry.name) in accepted]
    _show(board, shown, as_json, {place: str(error) for place, error in refusals.items()})
    raise Exit(1 if refusals or any(e.state not in ("scored", "running") for e in shown) else 0)


def show(name: Name, run: o.Store, as_json: o.Json = False) -> None:
    """Rank the entries, and mark ties.

    Example:
      fidfleet board show faces
    """
    from fidfleet.leaderboard.standings import standings

    board = _open(name, run)
    entries = [entry for entry in standings(board) if entry.state != "withdrawn"]
    _show(board, entries, as_json)
    raise Exit(int(any(entry.state == "unreadable" for entry in entries)))


def list_(run: o.Store, as_json: o.Json = False) -> None:
    """List the boards, with their leaders and rules.

    Example:
      fidfleet board list
    """
    from fidfleet.leaderboard.overview import summarise_boards
    from fidfleet.workspace import Workspace

    boards = summarise_boards(Workspace.connect(run).retrying_store)
    rows = [["Board", "Entries", "Leader", "FID", "Rules"]]
    for each in boards:
        leader = each.leader
        best = [leader.name, f"{leader.metrics['fid'].value:.2f}"] if leader else ["", ""]
        entries = "" if each.entries is None else f"{each.entries:,}"
        rows.append([each.name, entries, *best, each.rules or "unreadable"])
    nothing = [["There are no boards. Make one with: fidfleet board create"]]
    print_output(as_json, {"boards": boards}, rows if boards else nothing)
    if errors := [each.error for each in boards if each.error]:
        raise Unreadable(" ".join(errors))


def withdraw(name: Name, entry: EntryName, run: o.Store) -> None:
    """Take an entry off the board. Its history stays.

    Example:
      fidfleet board withdraw faces "Small VAE"
    """
    from fidfleet.leaderboard.submission import withdraw_entry

    withdraw_entry(_open(name, run), entry)


def history(name: Name, run: o.Store, as_json: o.Json = False) -> None:
    """Show every submission, refusal and withdrawal.

    Example:
      fidfleet board history faces
    """
    board = _open(name, run)
    events, unreadable = [], []
    for key in board.history():
        try:
            events.append(board.event(key))
        except Unreadable as error:
            unreadable.append(str(error))
    events.sort(key=lambda event: event.time)
    rows = (
        (time.strftime("%F %R", time.gmtime(e.time)), e.kind, e.name, e.job or "", e.message or "")
        for e in events
    )
    print_output(as_json, {"name": name, "events": events}, rows)
    if unreadable:
        raise Unreadable(" ".join(unreadable))


def publish(
    name: Name,
    run: o.Store,
    out: Annotated[str, Option(metavar="DIR|URL", help="A folder, or s3://BUCKET/PREFIX.")],
    with_reference_images: Annotated[
        bool, Option("--with-reference-images", help="Show near-copies and their originals.")
    ] = False,
    with_sources: Annotated[
        bool, Option("--with-sources", help="Show paths, URLs, options and error messages.")
    ] = False,
    as_json: o.Json = False,
) -> None:
    """Write the board as a static site.

    Example:
      fidfleet board publish faces --out site
    """
    from fidfleet.leaderboard import site

    disclosure = site.Disclosure(with_reference_images, with_sources)
    files = site.publish(_open(name, run), out, disclosure)
    index = f"{out.rstrip('/')}/index.html"
    print_output(as_json, {"index": index, "files": files}, line=f"Wrote {index}")


def verify(
    name: Name,
    entry: EntryName,
    run: o.StoreAndDevice,
    shards: Annotated[int, Option(metavar="N", min=1, help="How many to recompute.")] = 3,
    as_json: o.Json = False,
) -> None:
    """Check an entry by recomputing some of it here.

    Example:
      fidfleet board verify faces "Small VAE" --shards 5
    """
    from fidfleet.leaderboard.board import Board
    from fidfleet.leaderboard.verification import CAVEAT, verify_entry
    from fidfleet.plan.stager import open_stager

    with open_stager(run, check_broker=False) as stager, redirect_stdout(sys.stderr):
        checks = verify_entry(Board.open(stager.store, name), entry, shards, stager)
    passed = all(check.passed for check in checks)
    verdict = {"verified": passed, "checks": checks, "note": CAVEAT}
    print_output(as_json, verdict, (check.row() for check in checks), paragraphs=[CAVEAT])
    raise Exit(0 if passed else 3)


def _open(name: str, run: RunSpec) -> "Board":
    from fidfleet.leaderboard.board import Board
    from fidfleet.workspace import Workspace

    return Board.open(Workspace.connect(run).retrying_store, name)


def _show(
    board: "Board", entries: "list[Standing]", as_json: bool, refused: dict[str, str] | None = None
) -> None:
    """Print the rules and entries. `refused` maps a name or a manifest line to its error."""
    from fidfleet.leaderboard import tables

    name, summary = board.rules.name, tables.describe_rules(board.rules)
    if as_json:
        extra = {} if refused is None else {"refused": refused}
        print_json({"name": name, "rules": summary, "entries": entries, **extra})
        return
    print_paragraph(f"{name}: {summary}.")
    if entries:
        print_rows(tables.display_rows(board.rules, entries))
    messages = {entry.name: entry.message for entry in entries if entry.message}
    for place, message in (messages | (refused or {})).items():
        print(plain(message if f" in {place}: " in message else f"{place}: {message}"))


app = command_group(
    "Run a leaderboard.", [create, list_, submit, show, withdraw, history, publish, verify]
)
