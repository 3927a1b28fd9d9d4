"""Reads the image files of a folder or an S3 prefix."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fidfleet_workers.sources import limits, names
from fidfleet_workers.sources.container import Contents, Deferred, Member, ReadOptions, unreadable
from fidfleet_workers.sources.locations import File
from fidfleet_workers.sources.selection import select_images


@dataclass(frozen=True)
class ImageFolder:
    """A container whose members are the individual image files of a folder or an S3 prefix."""

    label: str
    files: Mapping[str, File]
    options: ReadOptions

    def scan(self) -> Contents:
        """List the image files, sorted by name.

        Local files are listed with size 0 and checked in `read`, which saves a system call each.
        """
        sizes = {n: 0 if isinstance(file, Path) else file.size for n, file in self.files.items()}
        members = [Member(name, 0, size) for name, size in sizes.items()]
        return select_images(self.label, members, self.options, is_tar=False)

    def read(self, members: Sequence[Member]) -> Iterator[Deferred]:
        """Leave each file to be read by some thread."""
        return (Deferred(0, partial(self._read_file, member.name)) for member in members)

    def _read_file(self, name: str) -> bytes:
        source = self.files[name]
        if not isinstance(source, Path):
            return source.read(0, source.size)
        try:
            # Each system call hands Python's lock over, and `open` would make twice as many.
            descriptor = os.open(source, os.O_RDONLY | getattr(os, "O_BINARY", 0))
            try:
                if (size := os.fstat(descriptor).st_size) > limits.MAX_IMAGE_BYTES:
                    limits.check_bytes(names.join(self.label, name), size, limits.MAX_IMAGE_BYTES)
                data = os.read(descriptor, size)
                while len(data) < size and (more := os.read(descriptor, size - len(data))):
                    data += more
            finally:
                os.close(descriptor)
        except OSError as error:
            raise unreadable(names.join(self.label, name), error) from error
        return data
