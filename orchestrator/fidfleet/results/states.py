"""Works out where a job stands from the store, without looking at its shards."""

from dataclasses import dataclass

from fidfleet.results.stored import retired_result, stored_result
from fidfleet_storage.backends.store import Store
from fidfleet_storage.records.job import Event, Round, State
from fidfleet_storage.records.result import Result
from fidfleet_storage.repositories.joblog import JobLog


@dataclass(frozen=True)
class Outcome:
    """What has come of a job so far.

    Attributes:
        message: Why it is in this state, if that is known.
        result: Set if it is done or superseded.
        round: Its last submission to a fleet, if it is running there.
    """

    state: State
    message: str | None = None
    result: Result | None = None
    round: Round | None = None


def outcome_of(store: Store, job: str) -> Outcome:
    """Return a job's outcome, given its full id. Raises `Unreadable` for a damaged record."""
    log = JobLog(store)
    latest = log.latest_round(job)
    is_open = latest is not None and log.is_open(latest)
    # The result is read after the round, because a worker stores it before it closes the round.
    result = stored_result(store, job)
    if result and not result.superseded:
        return Outcome("done", result=result)
    failure = None if is_open else log.local_failure(job)
    if result is None and not is_open:
        result = retired_result(store, job)
    if result and result.superseded:
        again = f" Computing it again failed. {failure.message}" if failure else ""
        return Outcome("superseded", result.superseded.reason + again, result)
    if ending := failure or (latest and log.ending(latest)):
        return Outcome(state_after(ending), ending.message)
    if latest:
        return Outcome("running", round=latest)
    message = "It is running in one process, or was stopped. The same command resumes it."
    return Outcome("local", message)


def state_after(ending: Event) -> State:
    """Return the state that a failure or a cancellation leaves a job in."""
    return "cancelled" if ending.kind == "cancelled" else "failed"
