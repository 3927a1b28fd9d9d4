"""Passes `--option key=` to a `load_weights` call inside the user's own generator function."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from fidfleet_workers.checkpoints.errors import UnknownKey


@dataclass
class KeyChoice:
    """The user's `--option key=`, and how the `load_weights` calls of a generator used it.

    Attributes:
        key: The name of the set of weights to load, or None if the user gave none.
        checkpoint: The job's `--checkpoint`. Unlike any other file, it must contain the key.
        used: Whether some call loaded the set that the key names.
        notes: Remarks for the result, such as which set was loaded.
        deferred_error: The error from the first file that lacked the key and was loaded without it.
            It is raised when the `default_weights_key` block ends, unless `was_effective`.
        was_effective: Whether the key selected an average, or a set in a file that requires a key.
    """

    key: str | None
    checkpoint: Path | None = None
    used: bool = False
    notes: list[str] = field(default_factory=list)
    deferred_error: UnknownKey | None = None
    was_effective: bool = False


_CURRENT: ContextVar[KeyChoice | None] = ContextVar("default_weights_key", default=None)


@contextmanager
def default_weights_key(key: str | None, checkpoint: Path | None = None) -> Iterator[KeyChoice]:
    """Make `key` the default for every `load_weights` call inside the block.

    `checkpoint` is the job's main file, which must contain the key. Any other file that has a
    single set of weights may lack it, provided that the key takes effect in some file.
    """
    choice = KeyChoice(None if key is None else str(key), checkpoint)  # key=1 parses as an int
    token = _CURRENT.set(choice)
    try:
        yield choice
    finally:
        _CURRENT.reset(token)
    if choice.deferred_error and not choice.was_effective:
        raise choice.deferred_error


def current_choice() -> KeyChoice:
    """The `KeyChoice` of the enclosing `default_weights_key` block, or else an empty one."""
    return _CURRENT.get() or KeyChoice(None)
