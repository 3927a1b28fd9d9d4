"""Submits and withdraws entries."""

import time
from collections.abc import Sequence
from dataclasses import field, replace
from typing import Annotated

from pydantic import AfterValidator, ConfigDict, Field, JsonValue
from pydantic.dataclasses import dataclass

from fidfleet.jobs import wait_for
from fidfleet.leaderboard.board import Board
from fidfleet.leaderboard.standings import Standing, standing_of
from fidfleet.metrics.catalogue import find_metrics
from fidfleet.plan.desk import Desk
from fidfleet.plan.generated import varied
from fidfleet.plan.job import assemble_job, plan_samples
from fidfleet.request import Request
from fidfleet.run import record_job, start_job
from fidfleet.validation import as_option, validating
from fidfleet_storage.documents import from_json
from fidfleet_storage.errors import BadInput, JobFailed, NoFitWorker, Unfit
from fidfleet_storage.records.boards import EntryEvent, Rules
from fidfleet_storage.records.job import Job


def _one_line(text: str) -> str:
    line = " ".join(text.split())
    visible = line.replace("\u200c", "").replace("\u200d", "")  # joiners, in emoji and in Persian
    if not visible or not visible.isprintable():
        raise ValueError("it must be visible text, without control characters")
    return line


def _web_address(text: str) -> str:
    if not text.lower().startswith(("https://", "http://")) or len(text.split()) > 1:
        raise ValueError("it must be one address that starts with https:// or http://")
    return text.strip()


Name = Annotated[str, Field(max_length=200), AfterValidator(_one_line)]


@dataclass(frozen=True, config=ConfigDict(extra="forbid", coerce_numbers_to_str=True))
class Entry:
    """What an entrant may choose. The board's rules decide the rest, and no entry brings code."""

    name: Name
    samples: str | None = None
    generator: str | None = None
    checkpoint: str | None = None
    options: dict[str, JsonValue] = field(default_factory=dict)
    assets: dict[str, str] = field(default_factory=dict)
    value_range: str | list[float] | None = None
    column: str | None = None
    layout: str | None = None
    team: Name | None = None
    link: Annotated[str, Field(max_length=2000), AfterValidator(_web_address)] | None = None
    notes: Annotated[str, Field(max_length=2000)] | None = None

    def __post_init__(self) -> None:
        if (self.samples is None) == (self.generator is None):
            raise ValueError("give either its samples or a generator, and not both")


def submit_entries(
    board: Board, entries: Sequence[Entry], wait: bool, desk: Desk
) -> dict[str, BadInput]:
    """One bad entry does not stop the rest. Returns the refusals, by the entry's name."""
    refusals, jobs = {}, []
    for entry in entries:
        try:
            with desk.aside() as own:
                jobs.append(_submit(board, entry, own))
        except BadInput as error:
            refusals[entry.name] = error
    for job in jobs if wait else ():
        try:
            wait_for(desk.workspace, job.id, desk.progress)
        except NoFitWorker:
            raise
        except JobFailed:
            continue  # its standing says why
    return refusals


def withdraw_entry(board: Board, name: str) -> None:
    while True:
        number, latest = board.latest(name)
        if latest is None:
            raise BadInput(f"The board {board.rules.name} has no entry {name!r}. Check the name.")
        event = replace(latest, kind="withdrawn", time=time.time(), message=None)
        if latest.kind == "withdrawn" or board.append(number, event):
            return


def _submit(board: Board, entry: Entry, desk: Desk) -> Job:
    source = entry.samples or f"{entry.generator} {entry.checkpoint or ''}".strip()
    event = EntryEvent(
        "submitted", entry.name, time.time(), None, entry.team, entry.link, entry.notes, source
    )
    try:
        job = _plan(board.rules, entry, desk)
        desk.pin(job)
        desk.stage()  # in one process too, because `verify` reads the inputs again
    except (BadInput, Unfit) as error:  # such as an entrant's bucket that is closed to us
        _record(board, replace(event, kind="failed", message=str(error)))
        raise BadInput(str(error)) from error
    record_job(board.store, job)
    if not _record(board, event := replace(event, job=job.id)):
        raise BadInput(
            f"The name {entry.name!r} is taken on board {board.rules.name}. "
            "Choose another, or withdraw that entry first."
        )
    try:
        start_job(job, desk)
    except BadInput as error:
        _record(board, replace(event, kind="failed", message=str(error)))
        raise
    return job


def _record(board: Board, event: EntryEvent) -> bool:
    """Log an event, unless its name belongs to another job that stands."""
    while True:
        number, latest = board.latest(event.name)
        if latest and replace(latest, time=event.time) == event:
            return True
        holder: Standing | None = standing_of(board, latest) if latest else None
        if holder and holder.state in ("scored", "running") and holder.job != event.job:
            return False
        if board.append(number, event):
            return True


def _plan(rules: Rules, entry: Entry, desk: Desk) -> Job:
    if entry.generator and entry.generator not in rules.generators:
        raise BadInput(
            f"The board {rules.name} does not take the generator {entry.generator!r}. "
            f"Submit images, or weights for: {', '.join(rules.generators)}."
        )
    chosen = {name: value for name, value in vars(entry).items() if name in Request.__annotations__}
    fixed = {"reference": rules.name, "n": rules.n, "seed": rules.seed, "prepare": rules.prepare}
    conditions = {"classes": rules.classes, "labels": rules.labels} if entry.generator else {}
    with validating(as_option):
        request = from_json(Request, chosen | fixed | conditions)
    samples = plan_samples(request, rules.shard_size, desk)
    if samples.generator:
        samples = varied(samples, prompts=rules.prompts)
    metrics = find_metrics(rules.metrics)
    return assemble_job([rules.protocol], metrics, samples, rules.reference, [], exhibits=True)
