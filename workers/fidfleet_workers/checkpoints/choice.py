"""Passes `--option key=` to a `load_weights` call inside the user's own generator function."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from fidfleet_workers.checkpoints.errors import UnknownKey


@dataclass
class KeyChoice:
    """The key that the user gave, and what `load_weights` did while it applied."""

    key: str | None
    checkpoint: Path | None = None  # the job's own, which the key is surely meant for
    used: bool = False
    notes: list[str] = field(default_factory=list)
    # Why a file was loaded without the key. That stands only if the key chose in another file.
    unknown: UnknownKey | None = None
    has_chosen: bool = False


_CURRENT: ContextVar[KeyChoice | None] = ContextVar("chosen_key", default=None)


@contextmanager
def chosen_key(key: str | None, checkpoint: Path | None = None) -> Iterator[KeyChoice]:
    """Within this block, `load_weights` takes `key` unless it is given a key of its own."""
    choice = KeyChoice(None if key is None else str(key), checkpoint)  # key=1 gives a number
    token = _CURRENT.set(choice)
    try:
        yield choice
    finally:
        _CURRENT.reset(token)
    if choice.unknown and not choice.has_chosen:
        raise choice.unknown


def current_choice() -> KeyChoice:
    """The choice of the enclosing `chosen_key` block, or an empty one outside any."""
    return _CURRENT.get() or KeyChoice(None)
