"""Every image of a set, wherever it lives, in one order."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fidfleet_storage.errors import BadInput
from fidfleet_workers.sources import limits, names
from fidfleet_workers.sources.arrays import Array, Rows
from fidfleet_workers.sources.container import (
    Container,
    Contents,
    ImageFile,
    Member,
    NoImages,
    ReadOptions,
    reading,
    refuse_option,
)
from fidfleet_workers.sources.formats import open_container, unpack
from fidfleet_workers.sources.locations import File, Found, find, open_file, size_of
from fidfleet_workers.sources.patterns import is_excluded
from fidfleet_workers.sources.places import AllowedSources
from fidfleet_workers.sources.selection import pick_images
from fidfleet_workers.sources.splits import check_one_split
from fidfleet_workers.sources.unread_formats import refuse_known_formats

if TYPE_CHECKING:
    from fidfleet_workers.sources.remote import RemoteFile


@dataclass(frozen=True, eq=False)
class OpenableContainer:
    """A container, or a single image on S3. `name` is relative to the set."""

    name: str
    open: Callable[[ExitStack], Container]
    options: ReadOptions
    remote: "RemoteFile | None" = None  # set when a worker can read it from S3 for itself

    @property
    def is_array(self) -> bool:
        """If so, its rows are scaled to 8 bits as they are read."""
        return self.options.layout is not None


class Entry(NamedTuple):
    holder: OpenableContainer
    member: Member


class ImageIndex:
    """A list of images that can be read in order. Close it when done."""

    def __init__(self, label: str, entries: Sequence[Entry], left_out: int) -> None:
        """`label` is the file or folder that the entries' names are relative to."""
        self.label, self.entries, self.left_out = label, entries, left_out
        self._files = ExitStack()
        self._current: tuple[OpenableContainer, Container] | None = None

    def read(self, entries: Sequence[Entry]) -> Iterator[ImageFile]:
        """Names are relative to the set."""
        for holder, run in groupby(entries, lambda entry: entry.holder):
            members = [entry.member for entry in run]
            with reading(names.join(self.label, holder.name)):
                for member, data in zip(members, self._open(holder).read(members), strict=True):
                    yield ImageFile(names.join(holder.name, member.name), data)

    def close(self) -> None:
        self._current = None
        self._files.close()

    def _open(self, holder: OpenableContainer) -> Container:
        # One stays open: a zip's directory is parsed once, and a thousand tars hold one handle.
        if self._current is None or self._current[0] is not holder:
            self.close()
            self._current = holder, holder.open(self._files)
        return self._current[1]


def index_array(label: str, rows: Rows, options: ReadOptions) -> ImageIndex:
    refuse_option(label, "column", options.column, "is one array")
    refuse_option(label, "exclude", options.exclude, "is one array")
    array = Array(label, rows, options)
    contents = array.scan()
    holder = OpenableContainer("", lambda files: array, contents.options)
    return ImageIndex(label, [Entry(holder, member) for member in contents.members], 0)


def index_images(
    location: str, options: ReadOptions, scratch: Path, allowed: AllowedSources | None = None
) -> ImageIndex:
    """List a folder, an S3 prefix, the matches of a pattern, or a container.

    Compressed containers are unpacked into `scratch`.
    """
    found = find(location, allowed)
    label = found.folder
    inside = f"{label.rstrip('/')}/"  # a shell completes a name from the working folder
    options = replace(options, exclude=tuple(p.removeprefix(inside) for p in options.exclude))
    if found.single is not None and not names.container_format(label):
        refuse_known_formats([label])
        raise BadInput(
            f"{label} is not a set of images. Give a folder, or a zip, tar, npz, npy, "
            "HDF5, Parquet or Arrow file."
        )
    listing = _Listing(label, options, scratch)
    if found.single is not None:
        listing.add_containers({"": found.single})
    else:
        listing.add_folder(found)
    for pattern in options.exclude:
        if not any(is_excluded(name, [pattern]) for name in listing.excluded):
            raise BadInput(f"No file in {label} matches the --exclude pattern {pattern!r}.")
    return ImageIndex(label, listing.entries, listing.left_out)


@dataclass
class _Listing:
    label: str
    options: ReadOptions
    scratch: Path
    entries: list[Entry] = field(default_factory=list)
    left_out: int = 0
    excluded: list[str] = field(default_factory=list)

    def add_folder(self, found: Found) -> None:
        """Its image files, or if it has none, the images in its containers."""
        folder = _LooseFiles(self.label, found.files, self.options)
        loose = folder.scan()
        self.excluded += loose.excluded
        others = found.files.keys() - set(loose.excluded) - {image.name for image in loose.members}
        containers = {n: found.files[n] for n in others if names.role(n) is names.Role.CONTAINER}
        if loose.members:
            if containers:
                self._check_secondary(containers, [found.files[m.name] for m in loose.members])
            shared = OpenableContainer("", lambda _: folder, ReadOptions())
            self.left_out, self.entries = (
                loose.left_out,
                [
                    Entry(
                        shared if isinstance(file, Path) else replace(shared, remote=file), member
                    )
                    for member in loose.members
                    for file in [found.files[member.name]]
                ],
            )
            return
        # img2dataset puts a table of captions beside each tar.
        for name in [name for name in containers if name.endswith(".tar")]:
            containers.pop(f"{name.removesuffix('.tar')}.parquet", None)
        if not containers:
            refuse_known_formats(names.join(self.label, name) for name in sorted(others))
        self.left_out = len(found.files) - len(containers)
        self.add_containers(containers)
        if not found.by_pattern:
            check_one_split(self.label, {entry.holder.name for entry in self.entries})

    def add_containers(self, containers: Mapping[str, File]) -> None:
        """Those that hold no images are left out, unless that is true of them all."""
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
            if plain := unpack(label, label, source, self.options, self.scratch, is_remote):
                file, format_name = plain, plain.name
            contents = _open_container(file, format_name, label, self.options, stack).scan()
        if names.container_format(label) == "npy":
            refuse_option(label, "column", self.options.column, "is one array")
        reopen = partial(_open_container, file, format_name, label, contents.options)
        remote = None if isinstance(file, Path) else file
        return OpenableContainer(name, reopen, contents.options, remote), contents

    def _check_secondary(self, containers: Mapping[str, File], loose: Sequence[File]) -> None:
        """Beside loose images, a container is mostly labels, statistics or a copy, and is left out.

        But a dataset's preview pictures must not be scored in place of the dataset.
        """
        if sum(map(size_of, containers.values())) < sum(map(size_of, loose)):
            return
        inner = _Listing(self.label, ReadOptions(), self.scratch)
        for name, file in sorted(containers.items()):
            with suppress(BadInput):
                inner.add_containers({name: file})
            if len(inner.entries) > len(loose):
                raise BadInput(
                    f"{self.label} holds {len(loose):,} image files, and more images inside {name}."
                    " Give a file, folder or pattern that holds only the set that you mean."
                )


@dataclass(frozen=True)
class _LooseFiles:
    label: str
    files: Mapping[str, File]
    options: ReadOptions

    def scan(self) -> Contents:
        # The size of a local file is checked when it is read, which saves a system call.
        sizes = {n: 0 if isinstance(file, Path) else file.size for n, file in self.files.items()}
        members = (Member(name, 0, size) for name, size in sizes.items())
        return pick_images(self.label, members, self.options, is_tar=False)

    def read(self, members: Sequence[Member]) -> Iterator[bytes]:
        for member in members:
            name = names.join(self.label, member.name)
            with reading(name), open_file(self.files[member.name]) as file:
                limits.check_bytes(name, file.seek(0, os.SEEK_END), limits.MAX_IMAGE_BYTES)
                file.seek(0)
                data = file.read()
            yield data


def _open_container(
    file: File, name: str, label: str, options: ReadOptions, stack: ExitStack
) -> Container:
    return open_container(name, label, stack.enter_context(open_file(file)), options)
