"""Submits and withdraws entries."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from fidfleet.config.specs import FileSpec, GeneratorSpec, ModelSpec, SamplingSpec
from fidfleet.leaderboard.board import Board
from fidfleet.leaderboard.entry import Entry
from fidfleet.leaderboard.standings import standing_of
from fidfleet.metrics.registry import find_metrics, revisions_of
from fidfleet.plan.files import ListedFiles
from fidfleet.plan.generated import plan_generator, with_checkpoint, with_prompts
from fidfleet.plan.job import assemble_job
from fidfleet.plan.precision import settle_precision
from fidfleet.plan.stager import InputStager
from fidfleet.results.superseding import LINES_AS_PROMPTS, has_json_as_prompts
from fidfleet.run.fleet_executor import current_user
from fidfleet.run.jobs import start_job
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
from fidfleet_storage.records.boards import EntryEvent, Rules
from fidfleet_storage.records.job import Job
from fidfleet_storage.records.labels import JobLabel
from fidfleet_storage.repositories.joblog import JobLog
from fidfleet_workers.sources.allowlist import AllowedSources

_SAMPLING_RULES = ("n", "seed", "prepare", "classes", "labels")


def submit_entries(
    board: Board,
    entries: Sequence[Entry],
    allowed: AllowedSources,
    wait: bool,
    recompute: bool,
    stager: InputStager,
) -> dict[str, BadInput]:
    """Start a job for each entry, and return the errors of refused entries by name.

    One bad entry does not stop the rest.

    Args:
        board: Its rules decide how the entries are scored.
        entries: What to score.
        allowed: The only locations that an entry's files may be read from.
        wait: Whether to wait for the jobs to end.
        recompute: Whether to compute again what the store already has.
        stager: Hashes and uploads the inputs.
    """
    refusals, started = {}, []
    for entry in entries:
        try:
            with stager.nested(allowed) as entry_stager:
                started.append(_submit(board, entry, recompute, entry_stager))
        except BadInput as error:
            refusals[entry.about.name] = error
    log = JobLog(board.store)
    for job_id in started if wait else ():
        try:
            wait_for(stager.workspace, job_id, stager.progress)
        except NoUsableWorker as error:
            if latest := log.own_round(job_id, current_user()):
                log.record(latest, "failed", error.cause)
        except (JobFailed, Unreadable):
            continue  # the entry's standing reports the cause
    return refusals


def withdraw_entry(board: Board, name: str) -> None:
    """Log the withdrawal of the entry called `name`, unless it is already withdrawn."""
    while True:
        number, latest = board.latest(name)
        if latest is None:
            raise BadInput(f"The board {board.rules.name} has no entry {name!r}. Check the name.")
        event = replace(latest, kind="withdrawn", time=time.time(), message=None)
        if latest.kind == "withdrawn" or board.append(number, event):
            return


def _submit(board: Board, entry: Entry, recompute: bool, stager: InputStager) -> str:
    """Plan, log and start an entry's job, and return the job's id."""
    about, source = entry.about, entry.source
    if isinstance(source, FileSpec):
        origin = source.source
    else:
        origin = f"{source.generator} {source.checkpoint or ''}".strip()
    event = EntryEvent(
        "submitted", about.name, time.time(), None, about.team, about.link, about.notes, origin
    )
    with _isolating_failure(board, event):
        job = _plan(board.rules, source, stager)
        stager.hold(job)
        # Upload the inputs even without a fleet, because `board verify` reads them again.
        stager.stage()
        stager.copy_from_s3(job.samples)
    JobLog(board.store).record_job(job)
    with _isolating_failure(board, None):
        is_free = _record(board, event := replace(event, job=job.id))
    if not is_free:
        raise BadInput(
            f"The name {about.name!r} is taken on board {board.rules.name}. "
            "Choose another, or withdraw that entry first."
        )
    with _isolating_failure(board, event):
        label = JobLabel(f"{board.rules.name}/{about.name}", {"board": board.rules.name})
        start_job(job, stager, recompute, label)
    return job.id


@contextmanager
def _isolating_failure(board: Board, event: EntryEvent | None) -> Iterator[None]:
    """Turn an error into a `BadInput` for this entry alone, and log `event`, if any, as failed."""
    try:
        yield
    except Unavailable:
        raise  # an outage is not this entry's fault, and would fail the next one too
    except Exception as error:
        message = str(error) if isinstance(error, FidfleetError) else f"{describe(error)}."
        with suppress(Unreadable):
            if event:
                _record(board, replace(event, kind="failed", message=message))
        raise BadInput(message) from error


def _record(board: Board, event: EntryEvent) -> bool:
    """Log an event. Return False if another scored, running or unreadable job has its name."""
    while True:
        number, latest = board.latest(event.name)
        if latest and replace(latest, time=event.time) == event:
            return True
        state = standing_of(board, latest).state if latest else None
        if latest and latest.job != event.job and state in ("scored", "running", "unreadable"):
            return False
        if board.append(number, event):
            return True


def _plan(rules: Rules, source: FileSpec | ModelSpec, stager: InputStager) -> Job:
    if revisions_of(metrics := find_metrics(rules.metrics)) != rules.revisions:
        raise BadInput(
            f"A metric has been revised since board {rules.name} was made. Make another."
        )
    if isinstance(source, FileSpec):
        files = replace(source, count=rules.n, seed=rules.seed, prepare=rules.prepare)
        with_names = any(metric.needs_names for metric in metrics)
        samples = ListedFiles(files, rules.shard_size, stager, with_names).planned()
    elif source.generator not in rules.generators:
        raise BadInput(
            f"The board {rules.name} does not take the generator {source.generator!r}. "
            f"Submit images, or weights for: {', '.join(rules.generators)}."
        )
    elif rules.prompts and has_json_as_prompts(stager.store, rules.prompts):
        raise BadInput(
            f"The board {rules.name} has wrong prompts. {LINES_AS_PROMPTS} Create another."
        )
    else:
        sampling = SamplingSpec(**{name: getattr(rules, name) for name in _SAMPLING_RULES})
        template = plan_generator(GeneratorSpec(source, sampling), rules.shard_size, stager)
        samples = with_checkpoint(with_prompts(template, rules.prompts), source.checkpoint, stager)
    job = assemble_job([rules.protocol], metrics, samples, rules.reference, for_board=True)
    return settle_precision(job, stager.store)
