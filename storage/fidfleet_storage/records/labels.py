"""When a job was run, and the name and tags that it was given. None of this is part of its id."""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

TagValue = str | bool | int | float


@dataclass(frozen=True)
class JobLabel:
    """What one request said about its job. A job that is run again can collect several.

    Attributes:
        name: The name that it was given. Many jobs may share one.
        tags: Further facts by key, such as the training step.
        options: As text, the options for reading its files, which its other records do not hold.
        time: When the request was made, in seconds since the epoch. It is set on storing.
    """

    name: str | None = None
    tags: dict[str, TagValue] = field(default_factory=dict)
    options: dict[str, str] = field(default_factory=dict)
    time: float = 0

    def __str__(self) -> str:
        tags = f"[{pairs_text(self.tags)}]" if self.tags else None
        return " ".join(filter(None, [self.name, tags]))


def value_text(value: object) -> str:
    """Write a tag's or an option's value as it would be typed on the command line."""
    return value if isinstance(value, str) and value.isprintable() else compact_json(value)


def pairs_text(pairs: Mapping[str, object]) -> str:
    """Write tags or options as in "step=900, ema=true"."""
    return ", ".join(f"{key}={value_text(value)}" for key, value in pairs.items())


def time_text(moment: float) -> str:
    """Write seconds since the epoch as the local date and time, to the minute."""
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))


def compact_json(value: object) -> str:
    """Write a value as JSON with no spaces, and with letters of any script as they are."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
