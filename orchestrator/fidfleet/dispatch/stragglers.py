"""Tells which running tasks are far slower than their like, and which have stopped altogether."""

from fidfleet.dispatch.policy import Pace
from fidfleet.dispatch.view import JobView
from fidfleet_workers.fleet.state import Lease

_SHORTEST_SECONDS = 2  # no task is slow before it has run this long
_SLOW_FACTOR = 2
_STALL_FACTOR = 5
_STALL_LEASES = 4  # a minute, by default
_LOADING_STALL_LEASES = 40  # ten minutes: loading a model shows no progress
_REDUCE_STALL_LEASES = 240  # an hour: nor does the arithmetic of a metric


def pace_of(lease: Lease, view: JobView) -> Pace | None:
    """Compare a task that is being computed with those of its like that have finished."""
    usual = view.usual_seconds(lease.task)
    if usual is None or lease.storing:
        return None
    left, whole = lease.seconds, lease.seconds
    if lease.images:  # the time since its last batch counts toward the next one
        projected = (
            (lease.seconds - lease.quiet_seconds) * view.images_in(lease.task) / lease.images
        )
        left, whole = max(projected - lease.seconds, lease.quiet_seconds), max(projected, whole)
    if lease.seconds > _SHORTEST_SECONDS and whole > _SLOW_FACTOR * usual and left > usual / 2:
        return "slow"
    return "ending" if lease.images and left < usual / 5 else None


def is_stalled(lease: Lease, view: JobView | None, lease_seconds: float) -> bool:
    """Return whether a task has shown no progress for far longer than whole ones have taken."""
    if lease.storing or lease.quiet_seconds < _STALL_LEASES * lease_seconds:
        return False
    usual = view.usual_seconds(lease.task) if view else None
    leases = _STALL_LEASES if usual and lease.images else _LOADING_STALL_LEASES
    leases = _REDUCE_STALL_LEASES if lease.task.is_reduce else leases
    return lease.quiet_seconds > max(leases * lease_seconds, _STALL_FACTOR * (usual or 0))
