"""Tells Flower and `celery inspect` how each task really ended.

A Celery task returns as soon as its shard is computed, and the upload goes on in a thread. So the
task raises `Ignore`, which keeps Celery from calling it a success, and the real outcome is sent
from here once it is known.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

from celery import Celery
from celery.worker.control import inspect_command
from kombu.exceptions import OperationalError
from redis import RedisError

from fidfleet_storage.errors import Unavailable, redact
from fidfleet_workers.fleet.broker import Broker

Outcome = Literal["succeeded", "failed", "revoked"]
"""Celery's own words. A task is "revoked" if it was no longer wanted from this worker."""

Reporter = Callable[[Outcome, str], None]
"""Takes a task's outcome, and the reason for it."""


def make_reporter(app: Celery, broker: Broker, worker: str, message_id: str) -> Reporter:
    """Return the function that reports the outcome of a task that `worker` has just begun.

    `message_id` is Celery's id for the task.
    """
    began = time.monotonic()

    def report(outcome: Outcome, reason: str) -> None:
        fields = {"exception" if outcome == "failed" else "result": redact(reason)}
        with suppress(Unavailable, OperationalError, RedisError):  # the store logs failures too
            if outcome == "failed":
                broker.record_failure(worker, f"{message_id}: {reason}")
            with app.events.default_dispatcher(f"fidfleet@{worker}") as events:
                seconds = time.monotonic() - began
                events.send(f"task-{outcome}", uuid=message_id, runtime=seconds, **fields)

    return report


@inspect_command()  # type: ignore[untyped-decorator]
def failed(state: Any) -> Any:
    """List the tasks that have failed lately, with their causes."""
    return state.app.recent_failures()
