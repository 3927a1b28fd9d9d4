"""Submits and withdraws entries."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import field, replace
from typing import Annotated

from pydantic import AfterValidator, ConfigDict, Field, JsonValue
from pydantic.dataclasses import dataclass

from fidfleet.config.specs import Request
from fidfleet.config.validation import as_option, validating
from fidfleet.leaderboard.board import Board
from fidfleet.leaderboard.standings import Standing, standing_of
from fidfleet.metrics.registry import find_metrics
from fidfleet.plan.generated import plan_generator, with_checkpoint, with_prompts
from fidfleet.plan.job import assemble_job, plan_samples
from fidfleet.plan.stager import InputStager
from fidfleet.results.superseding import LINES_AS_PROMPTS, has_json_as_prompts
from fidfleet.run.jobs import record_job, start_job
from fidfleet.run.reuse import discard_samples
from fidfleet.run.status import wait_for
from fidfleet_storage.errors import (
    BadInput,
    FidfleetError,
    JobFailed,
    NoUsableWorker,
    Unavailable,
    Unreadable,
    describe,
)
from fidfleet_storage.formats.documents import from_json
from fidfleet_storage.records.boards import EntryEvent, Rules
from fidfleet_storage.records.job import Job
from fidfleet_storage.repositories.joblog import JobLog
from fidfleet_workers.sources.places import AllowedSources, place_named_by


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
    exclude: str | list[str] | None = None
    mixed_sizes: bool = False
    team: Name | None = None
    link: Annotated[str, Field(max_length=2000), AfterValidator(_web_address)] | None = None
    notes: Annotated[str, Field(max_length=2000)] | None = None

    def __post_init__(self) -> None:
        if (self.samples is None) == (self.generator is None):
            raise ValueError("give either its samples or a generator, and not both")

    def own_places(self) -> tuple[str, ...]:
        """For an entry that the operator typed: the files and folders that it names."""
        named = filter(None, [self.samples, self.checkpoint, *self.assets.values()])
        return tuple(filter(None, map(place_named_by, named)))


def submit_entries(
    board: Board,
    entries: Sequence[Entry],
    allowed: AllowedSources,
    wait: bool,
    recompute: bool,
    stager: InputStager,
) -> dict[str, BadInput]:
    """Nothing is read for an entry from outside the `allowed` places.

    One bad entry does not stop the rest. Returns the refusals, by the entry's name.
    """
    refusals, started = {}, []
    for entry in entries:
        try:
            with stager.aside(allowed) as own:
                started.append(_submit(board, entry, recompute, own))
        except BadInput as error:
            refusals[entry.name] = error
    log = JobLog(board.store)
    for job_id in started if wait else ():
        try:
            wait_for(stager.workspace, job_id, stager.progress)
        except NoUsableWorker as error:
            if latest := log.latest_round(job_id):
                log.record(latest, "failed", error.cause)
        except (JobFailed, Unreadable):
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


def _submit(board: Board, entry: Entry, recompute: bool, stager: InputStager) -> str:
    """Returns the id of the entry's job."""
    source = entry.samples or f"{entry.generator} {entry.checkpoint or ''}".strip()
    event = EntryEvent(
        "submitted", entry.name, time.time(), None, entry.team, entry.link, entry.notes, source
    )
    with _failing_alone(board, event):
        job = _plan(board.rules, entry, stager)
        stager.hold(job)
        # In one process too, because `verify` reads the inputs again.
        stager.stage()
        stager.copy_from_s3(job.samples)
    record_job(board.store, job)
    with _failing_alone(board, None):
        is_free = _record(board, event := replace(event, job=job.id))
    if not is_free:
        raise BadInput(
            f"The name {entry.name!r} is taken on board {board.rules.name}. "
            "Choose another, or withdraw that entry first."
        )
    with _failing_alone(board, event):
        if recompute:
            discard_samples(job, stager)
        start_job(job, stager)
    return job.id


@contextmanager
def _failing_alone(board: Board, event: EntryEvent | None) -> Iterator[None]:
    """Whatever goes wrong becomes this entry's refusal, and is logged as the failure of `event`."""
    try:
        yield
    except Unavailable:
        raise  # an outage is no fault of the entry's, and the next would meet it too
    except Exception as error:
        message = str(error) if isinstance(error, FidfleetError) else f"{describe(error)}."
        with suppress(Unreadable):
            if event:
                _record(board, replace(event, kind="failed", message=message))
        raise BadInput(message) from error


def _record(board: Board, event: EntryEvent) -> bool:
    """Log an event, unless its name belongs to another job that stands."""
    while True:
        number, latest = board.latest(event.name)
        if latest and replace(latest, time=event.time) == event:
            return True
        holder: Standing | None = standing_of(board, latest) if latest else None
        if (
            holder
            and holder.state in ("scored", "running", "unreadable")
            and holder.job != event.job
        ):
            return False
        if board.append(number, event):
            return True


def _plan(rules: Rules, entry: Entry, stager: InputStager) -> Job:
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
    if not entry.generator:
        samples = plan_samples(request, rules.shard_size, stager)
    elif rules.prompts and has_json_as_prompts(stager.workspace.retrying_store, rules.prompts):
        raise BadInput(
            f"The board {rules.name} has wrong prompts. {LINES_AS_PROMPTS} Create another."
        )
    else:
        template = with_prompts(plan_generator(request, rules.shard_size, stager), rules.prompts)
        samples = with_checkpoint(template, request.checkpoint, stager)
    metrics = find_metrics(rules.metrics)
    return assemble_job([rules.protocol], metrics, samples, rules.reference, [], exhibits=True)
