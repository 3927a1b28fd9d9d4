"""fidfleet board."""

import sys
from contextlib import redirect_stdout
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from fidfleet.cli import options as o
from fidfleet.cli.output import plain, print_json, print_paragraph, print_rows
from fidfleet_storage.errors import BadInput, Unreadable

if TYPE_CHECKING:
    from fidfleet.leaderboard.board import Board
    from fidfleet.leaderboard.standings import Standing

app = Typer(help="Run a leaderboard.", no_args_is_help=True)

Name = Annotated[str, Argument(help="The board.")]
EntryName = Annotated[str, Argument(metavar="ENTRY", help="The entry's name.")]


@app.command()
def create(
    name: Name,
    reference: Annotated[str, Option(metavar="REF", help="The real images, or their name.")],
    n: Annotated[int, Option("-n", metavar="N", help="Samples in every entry.")],
    seed: Annotated[int, Option(metavar="N", help="Of every entry's noise or draw.")] = 0,
    resolution: Annotated[
        str | None, Option(metavar="SIZE", help="Such as 256. Default: any.")
    ] = None,
    copy_limit: Annotated[
        float, Option(metavar="SHARE", min=0, max=1, help="More near-copies are flagged.")
    ] = 0.02,
    allow_generator: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="What entries may give weights for. Default: the built-ins."),
    ] = None,
    classes: o.Classes = None,
    labels: o.Labels = None,
    prompts: o.Prompts = None,
    prompts_column: o.PromptsColumn = None,
    prepare: o.Prepare = None,
    reference_prepare: o.Prepare = None,
    reference_count: Annotated[int | None, o.option(o.SETS, "N", "Take a seeded draw.")] = None,
    reference_value_range: o.ValueRange = None,
    reference_column: o.Column = None,
    reference_exclude: o.Exclude = None,
    protocol: o.Protocol = None,
    weights: o.Weights = None,
    precision: o.Precision = None,
    metrics: o.Metrics = None,
    shard_size: o.ShardSize = None,
    store: o.Store = None,
    as_json: o.Json = False,
) -> None:
    """Fix the rules of a new board. They cannot change afterwards."""
    from fidfleet.config.specs import parse_request
    from fidfleet.leaderboard.rules import create_board
    from fidfleet.run.scoring import open_stager

    samples = dict(
        generator="any",
        n=n,
        seed=seed,
        classes=classes,
        labels=labels,
        prompts=prompts,
        prompts_column=prompts_column,
        prepare=prepare,
    )
    real = dict(
        reference=reference,
        reference_prepare=reference_prepare,
        reference_count=reference_count,
        reference_value_range=reference_value_range,
        reference_column=reference_column,
        reference_exclude=reference_exclude,
    )
    network = dict(protocol=protocol, weights=weights, precision=precision, metrics=metrics)
    request = parse_request(
        {**samples, **real, **network, "shard_size": shard_size, "store": store}
    )
    with open_stager(vars(request), check_broker=False) as stager:
        board = create_board(name, request, resolution, allow_generator or (), copy_limit, stager)
    _show(board, [], as_json)


@app.command()
def submit(
    board_name: Annotated[str, Argument(metavar="NAME", help="The board.")],
    samples: Annotated[
        str | None, Argument(help="Images, in any form that score takes.", show_default=False)
    ] = None,
    name: Annotated[str | None, Option(metavar="ENTRY", help="The entry's name.")] = None,
    manifest: Annotated[
        Path | None, Option(metavar="FILE", help="Many entries, as CSV or TOML.")
    ] = None,
    allow_source: Annotated[
        list[str] | None,
        Option(metavar="PLACE", help="A further folder, S3 prefix or hf://OWNER that it may read."),
    ] = None,
    team: Annotated[str | None, Option(metavar="TEXT")] = None,
    link: Annotated[str | None, Option(metavar="URL")] = None,
    notes: Annotated[str | None, Option(metavar="TEXT")] = None,
    generator: o.Generator = None,
    checkpoint: o.Checkpoint = None,
    options: o.GeneratorOptions = None,
    assets: o.Assets = None,
    value_range: o.ValueRange = None,
    column: o.Column = None,
    layout: o.Layout = None,
    exclude: o.Exclude = None,
    mixed_sizes: o.MixedSizes = False,
    device: o.Device = None,
    batch_size: o.BatchSize = None,
    store: o.Store = None,
    broker: o.Broker = None,
    recompute: o.Recompute = False,
    detach: o.Detach = False,
    as_json: o.Json = False,
) -> None:
    """Score an entry, or a manifest of them, under the board's rules."""
    from fidfleet.config.validation import as_option, validating
    from fidfleet.leaderboard.board import Board, entry_id
    from fidfleet.leaderboard.entries import Entry, submit_entries
    from fidfleet.leaderboard.manifest import read_manifest
    from fidfleet.leaderboard.standings import standings
    from fidfleet.run.scoring import open_stager
    from fidfleet_storage.formats.documents import from_json
    from fidfleet_workers.sources.places import AllowedSources

    about = dict(name=name, team=team, link=link, notes=notes)
    files = dict(
        samples=samples,
        value_range=value_range,
        column=column,
        layout=layout,
        exclude=exclude,
        mixed_sizes=mixed_sizes,
    )
    model = dict(
        generator=generator,
        checkpoint=checkpoint,
        options=o.typed_pairs("--option", options),
        assets=o.pairs("--asset", assets),
    )
    given = {key: value for key, value in {**about, **files, **model}.items() if value}
    if manifest and given:
        raise BadInput("A manifest describes its entries itself. Leave out the other options.")
    with validating(as_option):
        entries, refusals = read_manifest(manifest) if manifest else ([from_json(Entry, given)], {})
    own = (str(manifest.absolute().parent),) if manifest else entries[0].own_places()
    allowed = AllowedSources((*own, *(allow_source or ())))
    place = dict(device=device, batch_size=batch_size, store=store, broker=broker)
    with open_stager(place) as stager, redirect_stdout(sys.stderr):
        if detach:
            stager.workspace.check_broker()
        board = Board.open(stager.workspace.retrying_store, board_name)
        refusals |= submit_entries(board, entries, allowed, not detach, recompute, stager)
    if refusals and not manifest:
        raise next(iter(refusals.values()))
    accepted = {entry_id(entry.name) for entry in entries if entry.name not in refusals}
    shown = [entry for entry in standings(board) if entry_id(entry.name) in accepted]
    _show(board, shown, as_json, {place: str(error) for place, error in refusals.items()})
    raise Exit(1 if refusals or any(e.state not in ("scored", "running") for e in shown) else 0)


@app.command()
def show(name: Name, store: o.Store = None, as_json: o.Json = False) -> None:
    """Rank the entries, and mark those that cannot be told apart."""
    from fidfleet.leaderboard.standings import standings

    board = _open(name, store)
    entries = [entry for entry in standings(board) if entry.state != "withdrawn"]
    _show(board, entries, as_json)
    raise Exit(int(any(entry.state == "unreadable" for entry in entries)))


@app.command()
def withdraw(name: Name, entry: EntryName, store: o.Store = None) -> None:
    """Take an entry off the board. Its history stays."""
    from fidfleet.leaderboard.entries import withdraw_entry

    withdraw_entry(_open(name, store), entry)


@app.command()
def history(name: Name, store: o.Store = None, as_json: o.Json = False) -> None:
    """Show every submission, refusal and withdrawal."""
    board = _open(name, store)
    events, unreadable = [], []
    for key in board.history():
        try:
            events.append(board.event(key))
        except Unreadable as error:
            unreadable.append(str(error))
    events.sort(key=lambda event: event.time)
    if as_json:
        print_json({"name": name, "events": events})
    else:
        print_rows(
            (
                f"{datetime.fromtimestamp(e.time, UTC):%F %R}",
                e.kind,
                e.name,
                e.job or "",
                e.message or "",
            )
            for e in events
        )
    if unreadable:
        raise Unreadable(" ".join(unreadable))


@app.command()
def publish(
    name: Name,
    out: Annotated[str, Option(metavar="DIR|URL", help="A folder, or s3://BUCKET/PREFIX.")],
    with_reference_images: Annotated[
        bool, Option("--with-reference-images", help="Show near-copies and their originals.")
    ] = False,
    with_sources: Annotated[
        bool, Option("--with-sources", help="Show paths, URLs, options and error messages.")
    ] = False,
    store: o.Store = None,
    as_json: o.Json = False,
) -> None:
    """Write the board as a static site."""
    from fidfleet.leaderboard import site

    files = site.publish(
        _open(name, store), out, site.Disclosure(with_reference_images, with_sources)
    )
    index = f"{out.rstrip('/')}/index.html"
    if as_json:
        print_json({"index": index, "files": files})
    else:
        print(f"Wrote {index}")


@app.command()
def verify(
    name: Name,
    entry: EntryName,
    shards: Annotated[int, Option(metavar="N", min=1, help="How many to compute again.")] = 3,
    device: o.Device = None,
    store: o.Store = None,
    as_json: o.Json = False,
) -> None:
    """Compute random shards of an entry again, here, and check them and its score."""
    from fidfleet.leaderboard.board import Board
    from fidfleet.leaderboard.verification import LIMIT, verify_entry
    from fidfleet.run.scoring import open_stager

    with (
        open_stager({"store": store, "device": device}, check_broker=False) as stager,
        redirect_stdout(sys.stderr),
    ):
        checks = verify_entry(
            Board.open(stager.workspace.retrying_store, name), entry, shards, stager
        )
    passed = all(check.passed for check in checks)
    if as_json:
        print_json({"verified": passed, "checks": checks, "note": LIMIT})
    else:
        print_rows(
            (
                "ok" if c.passed else "FAILED",
                c.what,
                f"off by {c.error:.1e}; {c.tolerance:.0e} is allowed",
            )
            for c in checks
        )
        print_paragraph(LIMIT)
    raise Exit(0 if passed else 3)


def _open(name: str, store: str | None) -> "Board":
    from fidfleet.leaderboard.board import Board
    from fidfleet.workspace import Workspace

    return Board.open(Workspace.connect({"store": store}).retrying_store, name)


def _show(
    board: "Board", entries: "list[Standing]", as_json: bool, refused: dict[str, str] | None = None
) -> None:
    from fidfleet.leaderboard import tables

    rules = board.rules
    if as_json:
        extra = {} if refused is None else {"refused": refused}
        print_json(
            {"name": rules.name, "rules": tables.describe_rules(rules), "entries": entries, **extra}
        )
        return
    print_paragraph(f"{rules.name}: {tables.describe_rules(rules)}.")
    if entries:
        print_rows(tables.for_people(rules, entries))
    for place, message in (
        {e.name: e.message for e in entries if e.message} | (refused or {})
    ).items():
        print(plain(f"{place}: {message}"))
