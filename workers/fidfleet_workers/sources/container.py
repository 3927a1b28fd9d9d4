"""The interface shared by containers: files that hold many images, such as archives and arrays."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np

from fidfleet_storage.errors import BadInput, FidfleetError, describe


class ImageFile(NamedTuple):
    """The name and bytes of one image.

    An array's row is hashed and uploaded as an uncompressed PPM file. Until then `data` is only
    that file's header, and `pixels` is the row itself, as contiguous (H, W, 3) uint8.
    """

    name: str
    data: bytes
    pixels: np.ndarray | None = None

    @classmethod
    def of(cls, name: str, content: "Content") -> Self:
        """Wrap what a container has yielded, reading it first if it was deferred."""
        found = content.read() if isinstance(content, Deferred) else content
        if isinstance(found, bytes):
            return cls(name, found)
        return cls(name, b"P6 %d %d 255\n" % (found.shape[1], found.shape[0]), found)

    @property
    def pieces(self) -> list[bytes | memoryview]:
        """The bytes of the whole file, without copying them."""
        return [self.data] if self.pixels is None else [self.data, self.pixels.data.cast("B")]

    @property
    def size(self) -> int:
        """The length of the whole file in bytes."""
        return len(self.data) + (0 if self.pixels is None else self.pixels.size)


class Deferred(NamedTuple):
    """An image whose reading any thread may finish.

    Attributes:
        size: The bytes that it holds in memory until then.
        read: Returns the file's bytes, or an array's row.
    """

    size: int
    read: Callable[[], bytes | np.ndarray]


Content = bytes | Deferred


class Member(NamedTuple):
    """One image inside a container.

    Attributes:
        name: Its path within the container, or `[i]` for row i of an array or table.
        position: Where the container finds it: a directory index, a byte offset or a row number.
        size: Its length in bytes, or 0 where that is not known or not needed.
    """

    name: str
    position: int
    size: int


@dataclass(frozen=True)
class ReadOptions:
    """The user's options for reading a set, which supply what its files do not say.

    Attributes:
        column: The array, table column or WebDataset file ending that holds the images.
        layout: The order of an array's axes: NHWC, NCHW or NHW.
        value_range: The values that stand for black and for white.
        exclude: Patterns of the file and folder names to leave out.
    """

    column: str | None = None
    layout: str | None = None
    value_range: tuple[float, float] | None = None
    exclude: tuple[str, ...] = ()

    def identity(self) -> dict[str, object]:
        """Return the options that affect how a member is read, for hashing into ids.

        `exclude` is omitted because it only decides which members there are.
        """
        return {"column": self.column, "layout": self.layout, "value_range": self.value_range}


@dataclass(frozen=True)
class Contents:
    """The result of scanning a container.

    Attributes:
        members: Its images, in order.
        left_out: The number of files that were skipped, including the excluded ones.
        options: The options for reading the members, including any that the scan inferred.
        excluded: The names that matched an `exclude` pattern.
    """

    members: Sequence[Member]
    left_out: int
    options: ReadOptions
    excluded: Sequence[str] = ()


class NoImages(BadInput):
    """A file is valid but holds something other than images, such as labels or statistics."""


def refuse_option(label: str, option: str, value: object, reason: str) -> None:
    """Raise `BadInput` if an option that does not apply to this kind of file was given.

    Args:
        label: The file's full name, for error messages.
        option: The option's name on the command line, without the leading dashes.
        value: The option's value, which is falsy if it was not given.
        reason: Why it does not apply, worded to follow the label, as in "is one array".
    """
    if value:
        raise BadInput(
            f"{label} {reason}, so it takes no --{option} (or --reference-{option}). Leave it out."
        )


class Container(Protocol):
    """A source of many images, such as an archive, an array, a table or a folder."""

    def scan(self) -> Contents:
        """List the images, always in the same order."""

    def read(self, members: Sequence[Member]) -> Iterator[Content]:
        """Yield each member's image, for `ImageFile.of`."""


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Convert errors raised while parsing the file `name` into `BadInput`.

    It catches broadly because parsers raise almost any type of exception on a damaged file.
    """
    try:
        yield
    except (FidfleetError, MemoryError):
        raise
    except Exception as error:
        raise unreadable(name, error) from error


def unreadable(name: str, error: Exception) -> BadInput:
    """Build the error for a file that could not be opened or parsed."""
    return BadInput(
        f"Cannot read {name} ({describe(error)}). It may be cut off or damaged, "
        "or not what its name says. Replace or remove it."
    )
