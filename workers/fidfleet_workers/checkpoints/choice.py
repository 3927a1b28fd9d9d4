"""Passes `--option key=` to a `load_weights` call inside the user's own generator function."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass
class KeyChoice:
    """The key that the user gave, and what `load_weights` did while it applied."""

    key: str | None
    used: bool = False
    notes: list[str] = field(default_factory=list)


_CURRENT: ContextVar[KeyChoice | None] = ContextVar("chosen_key", default=None)


@contextmanager
def chosen_key(key: str | None) -> Iterator[KeyChoice]:
    """Within this block, `load_weights` takes `key` unless it is given a key of its own."""
    choice = KeyChoice(None if key is None else str(key))  # --option key=1 gives a number
    token = _CURRENT.set(choice)
    try:
        yield choice
    finally:
        _CURRENT.reset(token)


def current_choice() -> KeyChoice:
    """The choice of the enclosing `chosen_key` block, or an empty one outside any."""
    return _CURRENT.get() or KeyChoice(None)
