"""Ranks a board's entries. It reads two small records for each, and no partials."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

import numpy as np

from fidfleet.leaderboard.board import Board
from fidfleet.metrics.influence import is_noise
from fidfleet.results.stored import stored_result
from fidfleet_storage.errors import Unreadable
from fidfleet_storage.formats.layout import list_keys
from fidfleet_storage.records.boards import EntryEvent
from fidfleet_storage.records.result import MetricValue
from fidfleet_storage.repositories.joblog import JobLog

State = Literal["scored", "unreadable", "superseded", "running", "failed", "withdrawn"]
"""The states of an entry, in display order."""

_FROM_EVENT = ("name", "team", "link", "notes", "job", "source", "message")


@dataclass(frozen=True)
class Standing:
    """An entry's current state, scores and rank.

    Attributes:
        submitted: The Unix time of its latest event.
        source: Where its images or weights came from.
        message: Why it failed, or was flagged or left unranked.
        rank: Its position by FID, from 1. Only a scored entry with no flags has one.
        rank_range: The first and last positions among the entries that it ties with.
        tied_with: Those of its two neighbours whose difference from it is within sampling noise.
        flags: Signs of misconduct, such as "copies". Other problems are not flags.
    """

    name: str
    state: State
    team: str | None = None
    link: str | None = None
    notes: str | None = None
    submitted: float = 0
    job: str | None = None
    source: str | None = None
    message: str | None = None
    rank: int | None = None
    rank_range: tuple[int, int] | None = None
    tied_with: tuple[str, ...] = ()
    metrics: dict[str, MetricValue] = field(default_factory=dict)
    flags: tuple[str, ...] = ()


def standings(board: Board) -> list[Standing]:
    """List every entry of a board: the ranked ones in order, and then the others."""
    with ThreadPoolExecutor(8) as pool:
        entries = list(pool.map(lambda key: _standing_at(board, key), board.latest_keys()))
    eligible = [entry for entry in entries if entry.state == "scored" and not entry.flags]
    others = [entry for entry in entries if entry.state != "scored" or entry.flags]
    order = get_args(State)
    return [*rank(eligible), *sorted(others, key=lambda e: (order.index(e.state), e.name))]


def rank(entries: list[Standing]) -> list[Standing]:
    """Sort scored entries by FID and mark ties, by the same test as an unpaired `compare`."""
    entries = sorted(entries, key=lambda entry: (entry.metrics["fid"].value, entry.submitted))
    values = np.array([entry.metrics["fid"].value for entry in entries])
    errors = np.array([entry.metrics["fid"].stderr or 0 for entry in entries])
    ranked = []
    for place, entry in enumerate(entries):
        ties = is_noise(values - values[place], np.sqrt(errors**2 + errors[place] ** 2))
        first, last = np.flatnonzero(ties)[[0, -1]]
        neighbours = [i for i in (place - 1, place + 1) if 0 <= i < len(entries) and ties[i]]
        ranked.append(
            replace(
                entry,
                rank=int(np.searchsorted(values, values[place])) + 1,
                rank_range=(int(first) + 1, int(last) + 1),
                tied_with=tuple(entries[i].name for i in neighbours),
            )
        )
    return ranked


def _standing_at(board: Board, key: str) -> Standing:
    """Read one standing. An unreadable event is reported, never replaced by an older one."""
    try:
        return standing_of(board, board.event(key))
    except Unreadable as error:
        folder = key.rpartition("/")[0]
        name = f"(entry {folder.rpartition('/')[2]})"
        for earlier in list_keys(board.store, f"{folder}/"):
            with suppress(Unreadable):
                name = board.event(earlier).name
        return Standing(name, "unreadable", message=str(error))


def standing_of(board: Board, event: EntryEvent) -> Standing:
    """Work out an entry's standing, without a rank, from its latest event."""
    state = "running" if event.kind == "submitted" else event.kind
    shared = {name: getattr(event, name) for name in _FROM_EVENT}
    entry = Standing(state=state, submitted=event.time, **shared)
    if event.kind != "submitted" or event.job is None:
        return entry
    try:
        return _with_outcome(board, entry, event.job)
    except Unreadable as error:
        return replace(entry, state="unreadable", message=str(error))


def _with_outcome(board: Board, entry: Standing, job: str) -> Standing:
    result, rules = stored_result(board.store, job), board.rules
    if result is None:
        log = JobLog(board.store)
        latest = log.latest_round(job)
        ending = log.ending(latest) if latest else None
        return replace(entry, state="failed", message=ending.message) if ending else entry
    if result.superseded:
        message = f"{result.superseded.reason} Submit it again."
        return replace(entry, state="superseded", message=message)
    size = result.samples.resolution
    if rules.resolution not in (None, size):
        message = f"Its images are {size}, and this board takes {rules.resolution}."
        return replace(entry, state="failed", message=message)
    copies = result.metrics["copies"].value
    entry = replace(entry, state="scored", metrics=result.metrics)
    if copies <= rules.copy_limit:
        return entry
    message = (
        f"{copies:.1%} of its samples are near-copies of reference images; "
        f"the limit is {rules.copy_limit:.1%}."
    )
    return replace(entry, flags=("copies",), message=message)
