"""Lists a store's jobs, newest first.

One listing of the store's keys tells which jobs exist, with their times, names and tags. That
includes the jobs of earlier releases, and needs no index that could be out of date. Records are
then read only for the jobs that are shown.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Literal

from fidfleet.config.specs import ListSpec
from fidfleet.results.labels import has_tags, label_history, name_pattern, other_labels
from fidfleet.results.options import options_of
from fidfleet.results.states import outcome_of
from fidfleet_storage.backends.listed import ListedStore
from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import Missing, Unreadable
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.formats.layout import content_of
from fidfleet_storage.prefetch import prefetch_map
from fidfleet_storage.records.job import Job, ListedState
from fidfleet_storage.records.labels import JobLabel, TagValue
from fidfleet_storage.records.protocol import PinnedProtocol
from fidfleet_storage.records.result import MetricValue, ProtocolScore, Result, SetSummary
from fidfleet_storage.records.sets import ImageSet
from fidfleet_storage.repositories.labels import label_keys, normalised

_THREADS = 8

Kind = Literal["score", "board", "reference"]


@dataclass(frozen=True)
class ListedSet:
    """A job's samples or reference. `count` is None for statistics that were computed elsewhere."""

    id: str
    label: str
    count: int | None


@dataclass(frozen=True)
class ListedJob:
    """One job of a list.

    Attributes:
        job: Its id.
        name: Its name, if it has one.
        tags: Its tags.
        time: When it was last started or renamed, in seconds since the epoch.
        state: As in `status`, or "unreadable" if a record that it needs is damaged.
        other_labels: The other names and tags that it has been given, newest first.
        message: Why it is in this state, if that is known.
        kind: "board" for a board's entry, and "reference" for a set that is scored against itself,
            which is how `reference add` extracts features.
        metrics: By name, its scores under its first protocol. Empty unless it is done.
        other_protocols: Its scores under any further protocols.
        protocol: Its first protocol. This, `samples` and `reference` are None if it is unreadable.
        samples: What was scored.
        reference: The real images.
        options: As text, what the samples were made or read with.
    """

    job: str
    name: str | None
    tags: dict[str, TagValue]
    time: float
    state: ListedState
    other_labels: tuple[JobLabel, ...] = ()
    message: str | None = None
    kind: Kind = "score"
    metrics: dict[str, MetricValue] = field(default_factory=dict)
    other_protocols: tuple[ProtocolScore, ...] = ()
    protocol: PinnedProtocol | None = None
    samples: ListedSet | None = None
    reference: ListedSet | None = None
    options: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class JobList:
    """The jobs that match a filter, newest first, and whether the limit left out `more` of them."""

    jobs: list[ListedJob]
    more: bool


@dataclass(frozen=True)
class _Match:
    """A job that passed the filter, with the label by which it did."""

    job: str
    label: JobLabel
    history: list[JobLabel]


def list_jobs(store: Store, wanted: ListSpec) -> JobList:
    """Return the jobs that `wanted` asks for: all of them, if it has no limit."""
    listed = ListedStore(store, (keys.JOBS, keys.OPEN, keys.SETS))
    matches = _matches(listed, wanted)
    if wanted.state is None:  # every match is shown, so none beyond the limit needs to be read
        chosen = list(islice(matches, wanted.limit))
        jobs = list(prefetch_map(lambda match: _read(listed, match), chosen, _THREADS))
        return JobList(jobs, more=next(matches, None) is not None)
    possible = (match for match in matches if _may_be(listed, match.job, wanted.state))
    read = prefetch_map(lambda match: _read(listed, match), possible, _THREADS)
    in_state = (job for job in read if job.state == wanted.state)
    return JobList(list(islice(in_state, wanted.limit)), more=next(in_state, None) is not None)


def _matches(store: ListedStore, wanted: ListSpec) -> Iterator[_Match]:
    """Yield the jobs that have the wanted name, tags and time, newest first."""
    pattern = name_pattern(wanted.name) if wanted.name else None

    def fits(label: JobLabel) -> bool:
        if pattern and not (label.name and pattern.match(normalised(label.name))):
            return False
        return has_tags(label, wanted.tags)

    folders = {key.split("/")[2] for key in store.keys(keys.JOBS) if content_of(key)}
    ids = (job for job in folders if store.exists(keys.job(job)) or store.exists(keys.result(job)))
    times = sorted(((_time_of(store, job), job) for job in ids), reverse=True)
    for time, job in times:
        if wanted.since is not None and time < wanted.since:
            return
        history = label_history(store, job)
        if label := next(filter(fits, reversed(history)), None):
            yield _Match(job, label, history)


def _time_of(store: ListedStore, job: str) -> float:
    """A job's time, without reading any of its labels."""
    return (label_keys(store, job) or label_history(store, job))[-1].time


def _may_be(store: ListedStore, job: str, state: ListedState) -> bool:
    """Rule a state out by a job's keys alone, where that is possible."""
    if store.exists(keys.result(job)):
        return state in ("done", "superseded", "unreadable")
    return state != "done"


def _read(store: ListedStore, match: _Match) -> ListedJob:
    label, others = match.label, other_labels(match.history, match.label)
    row = ListedJob(match.job, label.name, label.tags, match.history[-1].time, "unreadable", others)
    try:
        outcome = outcome_of(store, match.job)
        row = replace(row, state=outcome.state, message=outcome.message)
        record: Result | Job = outcome.result or documents.read(store, keys.job(match.job), Job)
    except (Missing, Unreadable) as error:
        return replace(row, state="unreadable", message=str(error))
    if isinstance(record, Job):
        protocol, for_board = record.protocols[0], record.is_for_board
    else:
        protocol, for_board = record.protocol, store.exists(keys.report_images(match.job))
        if outcome.state == "done":  # a superseded score is never listed
            row = replace(row, metrics=record.metrics, other_protocols=record.other_protocols)
    is_reference = record.samples.id == record.reference.id
    return replace(
        row,
        kind="board" if for_board else "reference" if is_reference else "score",
        protocol=protocol,
        samples=_listed(record.samples),
        reference=_listed(record.reference),
        options=options_of(record.samples, label),
    )


def _listed(images: SetSummary | ImageSet) -> ListedSet:
    has_statistics = isinstance(images, ImageSet) and images.statistics
    return ListedSet(images.id, images.label, None if has_statistics else images.count)
