"""Reads image files out of zip and tar archives.

Members are only read into memory and never extracted, so a name such as `../x` is harmless.
"""

import posixpath
import tarfile
import zipfile
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from fidfleet_storage.errors import BadInput
from fidfleet_workers.sources import limits, names
from fidfleet_workers.sources.container import Contents, Member, ReadOptions, reading
from fidfleet_workers.sources.selection import select_images
from fidfleet_workers.sources.unread_formats import refuse_known_formats


class Zip:
    """A zip archive. A member's `position` is its index in the archive's directory."""

    def __init__(self, label: str, file: BinaryIO, options: ReadOptions) -> None:
        self._label, self._options = label, options
        self._zip = zipfile.ZipFile(file)

    def scan(self) -> Contents:
        """List the archive's images, sorted by name."""
        entries = enumerate(self._zip.infolist())
        files = (Member(e.filename, i, e.file_size) for i, e in entries if not e.is_dir())
        return _select_from_archive(self._label, list(files), self._options, is_tar=False)

    def read(self, members: Sequence[Member]) -> Iterator[bytes]:
        """Yield the decompressed bytes of each member."""
        entries = self._zip.infolist()
        for member in members:
            name = f"{self._label}/{member.name}"
            with reading(name), self._zip.open(entries[member.position]) as file:
                data = file.read(member.size + 1)
            yield data


class Tar:
    """An uncompressed tar, such as a WebDataset shard. A member's `position` is a byte offset."""

    def __init__(self, label: str, file: BinaryIO, options: ReadOptions) -> None:
        self._label, self._options = label, options
        self._file = file

    def scan(self) -> Contents:
        """List the archive's images, sorted by name, resolving links within the archive.

        `tarfile` treats a missing or damaged header as the end of the archive, so the
        end-of-archive marker is checked here to detect a truncated file.
        """
        files: dict[str, Member] = {}  # as in tar itself, a later entry replaces an earlier one
        links: dict[str, str] = {}
        with tarfile.open(fileobj=self._file, mode="r:") as archive:
            for entry in archive:
                name = posixpath.normpath(entry.name)
                if entry.isreg():
                    files[name] = Member(name, entry.offset_data, entry.size)
                elif entry.islnk() or entry.issym():
                    base = posixpath.dirname(name) if entry.issym() else ""
                    links[name] = posixpath.normpath(posixpath.join(base, entry.linkname))
                limits.check_count(self._label, len(files))
            self._file.seek(archive.offset)
            if self._file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has no end-of-archive mark")
        for name, target in links.items():
            if target in files:
                files[name] = files[target]._replace(name=name)
            elif names.is_excluded(name, self._options.exclude):
                files[name] = Member(name, 0, 0)
            elif names.role(name) is names.Role.IMAGE:
                raise BadInput(
                    f"{self._label}/{name} is a link to a file outside the archive. "
                    "Pack the files themselves, with `tar --dereference`."
                )
        return _select_from_archive(self._label, list(files.values()), self._options, is_tar=True)

    def read(self, members: Sequence[Member]) -> Iterator[bytes]:
        """Yield the bytes of each member."""
        for member in members:
            self._file.seek(member.position)
            yield self._file.read(member.size)


def _select_from_archive(
    label: str, files: Sequence[Member], options: ReadOptions, is_tar: bool
) -> Contents:
    """Select an archive's images, unless it holds a nested container that is larger than them.

    Such an archive is probably a packed dataset with a few preview images beside it, and the
    previews must not be scored in place of the dataset.
    """
    contents = select_images(label, files, options, is_tar)
    image_bytes = sum(image.size for image in contents.members)
    for file in files:
        is_nested_set = file.size > image_bytes and names.role(file.name) is names.Role.CONTAINER
        if is_nested_set and not names.is_excluded(file.name, options.exclude):
            raise BadInput(
                f"{label} is mostly {file.name}, and nested containers are not read. "
                "Unpack it, and give the file or folder that holds the set that you mean."
            )
    if not contents.members:
        refuse_known_formats(names.join(label, file.name) for file in files)
    return contents
