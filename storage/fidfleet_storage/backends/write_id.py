"""Tells the attempts of one write from those of another.

A write can succeed while its reply is lost, and its retry then finds the key taken. Comparing the
bytes would not say by whom, since two writers that race for a lock may send the same.
"""

import uuid
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Write:
    """An attempt at a write. Its random `id` is shared only with the other attempts at it."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    is_retry: bool = False


# Not an argument of `Store.create`, so that it passes through the stores that wrap another.
_CURRENT: ContextVar[Write | None] = ContextVar("write", default=None)


def current_write() -> Write:
    """Return the attempt that a backend's `create` is making. It is new outside `as_one_write`."""
    return _CURRENT.get() or Write()


def as_one_write(create: Callable[[], bool]) -> Callable[[], bool]:
    """Wrap a call of `Store.create`, so that calling it again retries the same write."""
    write = current_write()

    def attempt() -> bool:
        nonlocal write
        token = _CURRENT.set(write)
        try:
            return create()
        finally:
            _CURRENT.reset(token)
            write = replace(write, is_retry=True)

    return attempt
