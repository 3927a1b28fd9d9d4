"""Builds an ordered index of a set's images, whether they are in folders, containers or on S3."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fidfleet_storage.errors import BadInput
from fidfleet_workers.sources import limits, names
from fidfleet_workers.sources.allowlist import AllowedSources
from fidfleet_workers.sources.arrays import Array, Rows
from fidfleet_workers.sources.container import (
    Container,
    Content,
    Contents,
    Member,
    NoImages,
    ReadOptions,
    reading,
    refuse_option,
)
from fidfleet_workers.sources.entry_crc import EntryCrc
from fidfleet_workers.sources.folders import ImageFolder
from fidfleet_workers.sources.formats import open_container, unpack
from fidfleet_workers.sources.locations import (
    File,
    ResolvedLocation,
    find,
    find_all,
    open_file,
    size_of,
)
from fidfleet_workers.sources.splits import check_one_split
from fidfleet_workers.sources.unread_formats import refuse_known_formats

if TYPE_CHECKING:
    from fidfleet_workers.sources.remote import RemoteFile


@dataclass(frozen=True, eq=False)
class OpenableContainer:
    """A container that can be opened on demand, or a single image file on S3.

    Attributes:
        name: Its path relative to the set. Empty for a folder, or if it is the whole set.
        open: Opens it, and registers any open file with the given stack for closing.
        options: The options to read it with, including any that its scan inferred.
        remote: Its S3 object, if workers can read it from S3 directly.
        verify: Checks any checksum that covers the whole container.
    """

    name: str
    open: Callable[[ExitStack], Container]
    options: ReadOptions
    remote: "RemoteFile | None" = None
    verify: Callable[[], None] | None = None

    @property
    def is_array(self) -> bool:
        """Whether it is an array, whose rows are scaled to 8 bits as they are read."""
        return self.options.layout is not None


class Entry(NamedTuple):
    """One image of a set: the container that holds it, and its place in that container."""

    holder: OpenableContainer
    member: Member


class ImageIndex:
    """The ordered list of a set's images, and a reader for them. Close it when done."""

    def __init__(self, label: str, entries: Sequence[Entry], left_out: int) -> None:
        """Create an index of `entries`.

        `label` is the file or folder that their names are relative to. `left_out` is the number of
        files that were skipped.
        """
        self.label, self.entries, self.left_out = label, entries, left_out
        self._files = ExitStack()
        self._current: tuple[OpenableContainer, Container] | None = None

    def read(self, entries: Sequence[Entry]) -> Iterator[tuple[str, Content]]:
        """Yield each entry's name relative to the set, and its content for `ImageFile.of`."""
        for holder, group in groupby(entries, lambda entry: entry.holder):
            members = [entry.member for entry in group]
            with reading(names.join(self.label, holder.name)):
                for member, content in zip(members, self._open(holder).read(members), strict=True):
                    yield names.join(holder.name, member.name), content

    def verify(self) -> None:
        """Raise `BadInput` if a container fails its checksum. It is quickest after a whole read."""
        for holder in dict.fromkeys(entry.holder for entry in self.entries):
            if holder.verify:
                with reading(names.join(self.label, holder.name)):
                    holder.verify()

    def another_reader(self) -> "ImageIndex":
        """Return the same index with open files of its own, for another thread."""
        return ImageIndex(self.label, self.entries, self.left_out)

    def close(self) -> None:
        """Close the container that is currently open, if any."""
        self._current = None
        self._files.close()

    def _open(self, holder: OpenableContainer) -> Container:
        """Open a container, and keep it open until a different one is needed.

        That way a zip's directory is parsed only once, and a set of many tars uses one file handle.
        """
        if self._current is None or self._current[0] is not holder:
            self.close()
            self._current = holder, holder.open(self._files)
        return self._current[1]


def index_array(label: str, rows: Rows, options: ReadOptions) -> ImageIndex:
    """Index the rows of an in-memory array. `label` names it in error messages."""
    refuse_option(label, "column", options.column, "is one array")
    refuse_option(label, "exclude", options.exclude, "is one array")
    array = Array(label, rows, options)
    contents = array.scan()
    holder = OpenableContainer("", lambda files: array, contents.options)
    return ImageIndex(label, [Entry(holder, member) for member in contents.members], 0)


def index_images(
    location: str | Sequence[str],
    options: ReadOptions,
    scratch: Path,
    allowed: AllowedSources | None = None,
) -> ImageIndex:
    """Index the images of a folder, an S3 prefix, a container, or the matches of a pattern.

    Args:
        location: A local path or an S3 URL, which may be a glob pattern. Or a list of those.
        options: The user's options for reading the set.
        scratch: The folder that compressed containers are unpacked into.
        allowed: If given, the only places that one `location` may lead to.
    """
    found = find(location, allowed) if isinstance(location, str) else find_all(location)
    label = found.folder
    prefix = f"{label.rstrip('/')}/"  # shell completion puts this before an --exclude name
    options = replace(options, exclude=tuple(p.removeprefix(prefix) for p in options.exclude))
    builder = _IndexBuilder(label, options, scratch)
    if found.single is None:
        builder.add_folder(found)
    elif names.container_format(label):
        builder.add_containers({"": found.single})
    else:
        refuse_known_formats([label])
        raise BadInput(
            f"{label} is not a set of images. Give a folder, or a zip, tar, npz, npy, "
            "HDF5, Parquet or Arrow file."
        )
    for pattern in options.exclude:
        if not any(names.is_excluded(name, [pattern]) for name in builder.excluded):
            raise BadInput(f"No file in {label} matches the --exclude pattern {pattern!r}.")
    return ImageIndex(label, builder.entries, builder.left_out)


@dataclass
class _IndexBuilder:
    """Collects the entries of a set, and keeps track of the files that were skipped."""

    label: str
    options: ReadOptions
    scratch: Path
    entries: list[Entry] = field(default_factory=list)
    left_out: int = 0
    excluded: list[str] = field(default_factory=list)

    def add_folder(self, found: ResolvedLocation) -> None:
        """Add a folder's image files or, if it has none, the images in its containers."""
        folder = ImageFolder(self.label, found.files, self.options)
        images = folder.scan()
        self.excluded += images.excluded
        others = found.files.keys() - set(images.excluded) - {m.name for m in images.members}
        containers = {n: found.files[n] for n in others if names.role(n) is names.Role.CONTAINER}
        if images.members:
            if containers:
                self._check_not_previews(containers, [found.files[m.name] for m in images.members])
            shared = OpenableContainer("", lambda _: folder, ReadOptions())
            self.left_out = images.left_out
            for member in images.members:
                file = found.files[member.name]
                holder = shared if isinstance(file, Path) else replace(shared, remote=file)
                self.entries.append(Entry(holder, member))
            return
        # Skip the Parquet table of captions that img2dataset writes beside each tar.
        for name in [name for name in containers if name.endswith(".tar")]:
            containers.pop(f"{name.removesuffix('.tar')}.parquet", None)
        if not containers:
            refuse_known_formats(names.join(self.label, name) for name in sorted(others))
        self.left_out = len(found.files) - len(containers)
        self.add_containers(containers)
        if not found.by_pattern:
            check_one_split(self.label, {entry.holder.name for entry in self.entries})

    def add_containers(self, containers: Mapping[str, File]) -> None:
        """Add the images of each container, in order of name.

        A container without images is skipped, but if none has any, `NoImages` is raised.
        """
        ranges: dict[tuple[float, float], str] = {}
        empty: list[NoImages] = []
        for name in sorted(containers, key=names.sort_key):
            try:
                holder, contents = self._scan(name, containers[name])
            except NoImages as error:
                empty.append(error)
                continue
            self.entries += (Entry(holder, member) for member in contents.members)
            self.left_out += contents.left_out
            self.excluded += contents.excluded
            limits.check_count(self.label, len(self.entries))
            if contents.options.value_range:
                ranges[contents.options.value_range] = names.join(self.label, name)
        if empty and not self.entries:
            raise empty[0]
        self.left_out += len(empty)
        if len(ranges) > 1:
            raise BadInput(
                f"{' and '.join(ranges.values())} seem to have different ranges of values. "
                "State the range with --value-range LOW,HIGH (or --reference-value-range)."
            )

    def _scan(self, name: str, file: File) -> tuple[OpenableContainer, Contents]:
        label = format_name = names.join(self.label, name)
        with reading(label), ExitStack() as stack:
            source, is_remote = stack.enter_context(open_file(file)), not isinstance(file, Path)
            if unpacked := unpack(label, source, self.options, self.scratch, is_remote):
                file, format_name = unpacked, unpacked.name
            crc = EntryCrc() if isinstance(file, Path) else None
            contents = _open_container(file, format_name, label, self.options, crc, stack).scan()
        if names.container_format(label) == "npy":
            refuse_option(label, "column", self.options.column, "is one array")
        reopen = partial(_open_container, file, format_name, label, contents.options, crc)
        remote = None if isinstance(file, Path) else file
        verify = partial(_verify, file, crc) if crc and crc.is_expected else None
        return OpenableContainer(name, reopen, contents.options, remote, verify), contents

    def _check_not_previews(self, containers: Mapping[str, File], images: Sequence[File]) -> None:
        """Refuse a folder whose containers hold more images than it has image files.

        A container beside image files usually holds labels, statistics or a copy, and is skipped.
        But if it is the real dataset, the image files are only previews and must not be scored.
        """
        if sum(map(size_of, containers.values())) < sum(map(size_of, images)):
            return
        inner, count = _IndexBuilder(self.label, ReadOptions(), self.scratch), len(images)
        for name, file in sorted(containers.items()):
            with suppress(BadInput):
                inner.add_containers({name: file})
            if len(inner.entries) > count:
                raise BadInput(
                    f"{self.label} holds {count:,} image files, and more images inside {name}. "
                    "Give a file, folder or pattern that holds only the set that you mean."
                )


def _open_container(
    file: File, name: str, label: str, options: ReadOptions, crc: EntryCrc | None, stack: ExitStack
) -> Container:
    return open_container(name, label, stack.enter_context(open_file(file)), options, crc)


def _verify(file: File, crc: EntryCrc) -> None:
    with open_file(file) as opened:
        crc.verify(opened)
