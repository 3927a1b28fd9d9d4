"""Reports on, waits for, cancels and retries a job that is in the store."""

import math
import time
from dataclasses import dataclass, field, replace

from fidfleet.dispatch.summary import NOT_DISPATCHING, JobSummary, read_summary, summarise
from fidfleet.dispatch.view import JobView, unreadable_job
from fidfleet.progress import Progress
from fidfleet.results.finished import find_job
from fidfleet.results.labels import label_for, label_history, labelled, other_labels
from fidfleet.results.lookup import find_job_id
from fidfleet.results.options import options_of
from fidfleet.results.states import outcome_of, state_after
from fidfleet.results.stored import stored_result
from fidfleet.results.superseding import refuse_superseded
from fidfleet.run.fleet_executor import current_user
from fidfleet.workspace import Workspace
from fidfleet_storage.errors import BadInput, JobFailed, Unavailable, Unreadable
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.records.job import Job, Round, State
from fidfleet_storage.records.labels import JobLabel, TagValue
from fidfleet_storage.records.result import Result
from fidfleet_storage.repositories.joblog import JobLog
from fidfleet_storage.repositories.shard_lookup import SMALL_JOB, unfinished


@dataclass(frozen=True)
class JobProgress:
    """How many of a job's shards and images are done, over both of its sets."""

    shards_done: int
    shards_total: int
    images_done: int
    images_total: int


@dataclass(frozen=True)
class JobStatus:
    """The state of a job at one moment.

    Attributes:
        job: The job's id.
        state: "local" means that it was started without a fleet and has not finished, and
            "superseded" that its result is known to be wrong.
        progress: How much of it is done.
        message: Why it is in this state or why it is waiting, if that is known.
        result: Set if it is done or superseded.
        name: Its name, if it has one.
        tags: Its tags.
        time: When it was last started or renamed, in seconds since the epoch.
        options: As text, what its samples are made or read with.
        other_labels: The other names and tags that it has been given, newest first.
    """

    job: str
    state: State
    progress: JobProgress
    message: str | None = None
    result: Result | None = None
    name: str | None = None
    tags: dict[str, TagValue] = field(default_factory=dict)
    time: float | None = None
    options: dict[str, str] = field(default_factory=dict)
    other_labels: tuple[JobLabel, ...] = ()


def job_status(workspace: Workspace, name: str) -> JobStatus:
    """Return the status of a job, given its id, the start of that, or its name."""
    job_id, job = find_job_id(workspace.store, name), None
    try:
        job = documents.read(workspace.store, keys.job(job_id), Job)
        status = _status(workspace, job)
    except Unreadable as error:
        status = _status_from_log(workspace, job_id, error)
    history = label_history(workspace.store, job_id)
    label = label_for(history, name)
    return replace(
        status,
        result=status.result and labelled(status.result, label),
        name=label.name,
        tags=label.tags,
        time=label.time,
        options=options_of(job.samples, label) if job else {},
        other_labels=other_labels(history, label),
    )


def _status(workspace: Workspace, job: Job) -> JobStatus:
    outcome = outcome_of(workspace.store, job.id)
    if outcome.round:
        found, reason = _running(workspace, outcome.round)
        shards = found.shards_total - found.shards_left, found.shards_total
        progress = JobProgress(*shards, found.images_done, found.images_total)
        return JobStatus(job.id, outcome.state, progress, reason)
    work = job.work()
    pending = [] if outcome.result else unfinished(workspace.store, work)
    images = sum(each.shard.count for each in work.values())
    left = sum(work[shard].shard.count for shard in pending)
    progress = JobProgress(len(work) - len(pending), len(work), images - left, images)
    return JobStatus(job.id, outcome.state, progress, outcome.message, outcome.result)


def _running(workspace: Workspace, round_: Round) -> tuple[JobSummary, str | None]:
    """Return the progress of an open round, and why it is waiting if that is known."""
    fleet, now, reason = None, time.time(), None
    try:
        if workspace.settings.broker:
            broker = workspace.broker
            _, known = read_summary(broker, [round_]) or (None, {})
            if round_ in known and known[round_].queue:
                return known[round_], known[round_].hindrance
            fleet, now = broker.fleet(), broker.now()
            reason = None if broker.has_dispatcher() else NOT_DISPATCHING
    except Unavailable as error:
        reason = str(error)
    view = JobView(workspace.log, round_)
    view.learn(view.check.step(threads=8, seconds=math.inf))
    (found,) = summarise([view], fleet, now)[1]
    return found, found.hindrance or reason


def _status_from_log(workspace: Workspace, job: str, error: Unreadable) -> JobStatus:
    """The state of a job with an unreadable record, if its log can tell. If not, raise `error`."""
    latest, unknown = workspace.log.latest_round(job), JobProgress(0, 0, 0, 0)
    if latest is None or workspace.store.exists(keys.result(job)):
        raise error
    if workspace.log.is_open(latest):
        return JobStatus(job, "running", unknown, unreadable_job(job, error))
    if ending := workspace.log.ending(latest):
        return JobStatus(job, state_after(ending), unknown, ending.message)
    raise error


def wait_for(workspace: Workspace, job: str, progress: Progress) -> Result:
    """Wait for the job with the full id `job`, and return its result or raise `JobFailed`."""
    log = JobLog(workspace.retrying_store)
    if result := stored_result(log.store, job):
        refuse_superseded(result, JobFailed)
    elif not log.has_open_round(job) and (failure := log.local_failure(job)):
        raise JobFailed(f"Job {job} failed. {failure.message}")
    elif latest := log.latest_round(job):
        result = _follow_any(workspace, latest, progress)
    else:
        raise JobFailed(f"Job {job} was never sent to a fleet. Run its command again.")
    return labelled(result, label_history(log.store, job)[-1])


def _follow_any(workspace: Workspace, latest: Round, progress: Progress) -> Result:
    """Follow this user's open round of a job, or else those of others until none is left."""
    from fidfleet.dispatch.follow import follow  # structlog is slow to import

    log = JobLog(workspace.retrying_store)
    own = log.own_round(latest.job, current_user())
    if own and log.is_open(own):
        return follow(workspace, own, progress)
    while True:
        try:
            return follow(workspace, latest, progress)
        except JobFailed:
            others = log.open_rounds(latest.job)
            if not others or latest in others:
                raise
            latest = others[-1]


def cancel_job(workspace: Workspace, name: str, everyone: bool = False) -> int:
    """Cancel this user's newest request for a job, or with `everyone` all the requests for it.

    Returns the number of requests that stay open. With none, running shards stop in seconds.
    """
    log, (job, latest) = workspace.log, _unfinished_round(workspace, name, "cancel")
    owners = {each: log.owner(each) for each in log.open_rounds(job)}
    own = [each for each, owner in owners.items() if owner in (None, current_user())]
    if owners and not (own or everyone):
        raise BadInput(
            f"Job {job} was submitted by {' and '.join(sorted(set(map(str, owners.values()))))}, "
            f"and not by you. To stop it for them too: fidfleet cancel {job} --all"
        )
    ended = list(owners) if everyone else own[-1:]
    for each in ended or [latest]:
        log.record(each, "cancelled", f"To go on with it: fidfleet retry {job}")
    return len(owners) - len(ended)


def retry_job(workspace: Workspace, name: str) -> Round:
    """Open a new round of a job, by id or name, with no attempts or refusals counted."""
    log, (job, latest) = workspace.log, _unfinished_round(workspace, name, "retry")
    latest = log.own_round(job, current_user()) or latest
    work, earlier = find_job(workspace.store, job).work(), log.submission(latest)
    reused = len(work) - len(unfinished(workspace.store, work)) if len(work) <= SMALL_JOB else 0
    owner = earlier.owner if log.is_open(latest) else current_user()
    log.clear_local_failure(job)
    return log.reopen(latest, replace(earlier, time=time.time(), reused=reused, owner=owner))


def _unfinished_round(workspace: Workspace, name: str, action: str) -> tuple[str, Round]:
    job = find_job_id(workspace.store, name)
    latest = workspace.log.latest_round(job)
    if stored_result(workspace.store, job):
        raise BadInput(f"Job {job} is done, so there is nothing to {action}.")
    if latest is None:
        raise BadInput(
            f"Job {job} was never sent to a fleet, so there is nothing to {action}. Its own "
            "command resumes it; for a watch, that is: fidfleet nightly --once --retry"
        )
    return job, latest
