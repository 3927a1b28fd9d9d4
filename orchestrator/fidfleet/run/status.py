"""Reports on, waits for, cancels and retries a job that is in the store."""

import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

from fidfleet.dispatch import policy
from fidfleet.dispatch.view import JobView, unreadable_job
from fidfleet.progress import Progress
from fidfleet.results.finished import find_job, find_job_id
from fidfleet.results.stored import retired_result, stored_result
from fidfleet.results.superseding import refuse_superseded
from fidfleet.workspace import Workspace
from fidfleet_storage.errors import BadInput, JobFailed, Unavailable, Unreadable
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.records.job import Event, Job, Round
from fidfleet_storage.records.result import Result
from fidfleet_storage.repositories.joblog import JobLog
from fidfleet_storage.repositories.outputs import unfinished

State = Literal["running", "done", "superseded", "failed", "cancelled", "local"]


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
    """

    job: str
    state: State
    progress: JobProgress
    message: str | None = None
    result: Result | None = None


def job_status(workspace: Workspace, name: str) -> JobStatus:
    """Return the status of the job whose id is, or starts with, `name`."""
    job_id = find_job_id(workspace.store, name)
    try:
        return _status(workspace, documents.read(workspace.store, keys.job(job_id), Job))
    except Unreadable as error:  # the job's log may still tell its state
        latest = workspace.log.latest_round(job_id)
        if latest is None or workspace.store.exists(keys.result(job_id)):
            raise
        unknown = JobProgress(0, 0, 0, 0)
        if workspace.log.is_open(latest):
            return JobStatus(job_id, "running", unknown, unreadable_job(job_id, error))
        if ending := workspace.log.ending(latest):
            return JobStatus(job_id, _state_after(ending), unknown, ending.message)
        raise


def _state_after(ending: Event) -> State:
    return "cancelled" if ending.kind == "cancelled" else "failed"


def _status(workspace: Workspace, job: Job) -> JobStatus:
    work = job.work()

    def progress(pending: Collection[str]) -> JobProgress:
        images = sum(each.shard.count for each in work.values())
        left = sum(work[shard].shard.count for shard in pending)
        return JobProgress(len(work) - len(pending), len(work), images - left, images)

    result, latest = stored_result(workspace.store, job.id), workspace.log.latest_round(job.id)
    if result is None and not (latest and workspace.log.is_open(latest)):
        result = retired_result(workspace.store, job.id)
    if result and result.superseded:
        return JobStatus(job.id, "superseded", progress([]), result.superseded.reason, result)
    if result:
        return JobStatus(job.id, "done", progress([]), result=result)
    if latest is None:
        message = "It is running in one process, or was stopped. The same command resumes it."
        pending = list(unfinished(workspace.store, work))
        return JobStatus(job.id, "local", progress(pending), message)
    view = JobView(workspace.log, latest)
    if ending := view.ending:
        return JobStatus(job.id, _state_after(ending), progress(view.pending), ending.message)
    return JobStatus(job.id, "running", progress(view.pending), _waiting_reason(workspace, view))


def wait_for(workspace: Workspace, job: str, progress: Progress) -> Result:
    """Wait for the job with the full id `job`, and return its result or raise `JobFailed`."""
    from fidfleet.dispatch.follow import follow  # Celery is slow to import

    if result := stored_result(workspace.retrying_store, job):
        refuse_superseded(result, JobFailed)
        return result
    latest = JobLog(workspace.retrying_store).latest_round(job)
    if latest is None:
        raise JobFailed(f"Job {job} was never sent to a fleet. Run its command again.")
    return follow(workspace, latest, progress)


def cancel_job(workspace: Workspace, name: str) -> None:
    """Cancel a job by id or id prefix. Finished shards are kept; running ones stop in seconds."""
    job, latest = _unfinished_round(workspace, name, "cancel")
    workspace.log.record(latest, "cancelled", f"To go on with it: fidfleet retry {job}")


def retry_job(workspace: Workspace, name: str) -> Round:
    """Open a new round of a job, by id or id prefix, with no attempts or refusals counted."""
    job, latest = _unfinished_round(workspace, name, "retry")
    work, earlier = find_job(workspace.store, job).work(), workspace.log.submission(latest)
    reused = len(work) - sum(1 for _ in unfinished(workspace.store, work))
    return workspace.log.reopen(latest, replace(earlier, time=time.time(), reused=reused))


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


def _waiting_reason(workspace: Workspace, view: JobView) -> str | None:
    if not workspace.settings.broker:
        return None
    try:
        reason = policy.blocking_reason(view.state(1), workspace.broker.fleet(), time.time())
        if reason is None and not workspace.broker.has_dispatcher():
            return "Nothing is dispatching. Start `fidfleet orchestrator`."
    except Unavailable as error:
        return str(error)
    return reason
