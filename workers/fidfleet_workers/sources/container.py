"""The interface of everything that holds images."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from fidfleet_storage.errors import BadInput, FidfleetError, describe


class ImageFile(NamedTuple):
    """Every source gives image files. A row of an array becomes an uncompressed PPM."""

    name: str
    data: bytes


class Member(NamedTuple):
    name: str
    position: int  # what it means is up to the container
    size: int


@dataclass(frozen=True)
class ReadOptions:
    """What a user can state about a set, where its files do not say."""

    column: str | None = None
    layout: str | None = None
    value_range: tuple[float, float] | None = None
    exclude: tuple[str, ...] = ()  # patterns of names

    def identity(self) -> dict[str, object]:
        """How a member is read. `exclude` only decides which members there are."""
        return {"column": self.column, "layout": self.layout, "value_range": self.value_range}


@dataclass(frozen=True)
class Contents:
    members: Sequence[Member]
    left_out: int
    options: ReadOptions  # with whatever the scan found out filled in
    excluded: Sequence[str] = ()  # the names that `exclude` matched


class NoImages(BadInput):
    """A sound file that holds something else, such as labels, captions or statistics."""


def refuse_option(label: str, option: str, value: object, reason: str) -> None:
    """For an option that was given, and that this kind of file has no use for."""
    if value:
        raise BadInput(
            f"{label} {reason}, so it takes no --{option} (or --reference-{option}). Leave it out."
        )


class Container(Protocol):
    def scan(self) -> Contents:
        """List the images, in their one order."""

    def read(self, members: Sequence[Member]) -> Iterator[bytes]:
        """The bytes of each member's image file."""


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Report a parser's failure as bad input. On damaged files they raise almost anything."""
    try:
        yield
    except (FidfleetError, MemoryError):
        raise
    except Exception as error:
        raise BadInput(
            f"Cannot read {name} ({describe(error)}). It may be cut off or damaged, "
            "or not what its name says. Replace or remove it."
        ) from error
