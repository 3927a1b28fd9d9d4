"""Every image of a set, wherever it lives, in one order."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fidfleet_storage.errors import BadInput
from fidfleet_workers.sources import limits, names
from fidfleet_workers.sources.archives import pick_images
from fidfleet_workers.sources.arrays import Array, Rows
from fidfleet_workers.sources.container import (
    Container,
    Contents,
    ImageFile,
    Member,
    ReadOptions,
    reading,
)
from fidfleet_workers.sources.formats import open_container, unpack
from fidfleet_workers.sources.locations import File, find, open_file, size_of

if TYPE_CHECKING:
    from fidfleet_workers.sources.remote import RemoteFile


@dataclass(frozen=True, eq=False)
class Holder:
    """A container, or a single image on S3. `name` is relative to the set."""

    name: str
    open: Callable[[ExitStack], Container]
    options: ReadOptions
    remote: "RemoteFile | None" = None  # set when a worker can read it from S3 for itself


class Entry(NamedTuple):
    holder: Holder
    member: Member


class Catalogue:
    """A list of images that can be read in order. Close it when done."""

    def __init__(self, label: str, entries: Sequence[Entry], left_out: int) -> None:
        self.label, self.entries, self.left_out = label, entries, left_out
        self._files = ExitStack()
        self._current: tuple[Holder, Container] | None = None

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

    def _open(self, holder: Holder) -> Container:
        # One stays open: a zip's directory is parsed once, and a thousand tars hold one handle.
        if self._current is None or self._current[0] is not holder:
            self.close()
            self._current = holder, holder.open(self._files)
        return self._current[1]


def catalogue_array(label: str, rows: Rows, options: ReadOptions) -> Catalogue:
    array = Array(label, rows, options)
    holder = Holder("", lambda files: array, options)
    return Catalogue(label, [Entry(holder, member) for member in array.scan().members], 0)


def catalogue(location: str, options: ReadOptions, scratch: Path) -> Catalogue:
    """List a folder, an S3 prefix or a container. Compressed ones are unpacked into `scratch`."""
    single, files = find(location)
    if single is not None:
        if not names.container_format(location):
            raise BadInput(
                f"{location} is not a set of images. Give a folder, or a zip, tar, npz, npy, "
                "HDF5 or Parquet file."
            )
        return _catalogue_containers(location, {"": single}, 0, options, scratch)

    folder = _LooseFiles(location, files)
    loose = folder.scan()
    containers = {n: file for n, file in files.items() if names.role(n) is names.Role.CONTAINER}
    if not loose.members:
        others = len(files) - len(containers)
        return _catalogue_containers(location, containers, others, options, scratch)
    if containers:
        _check_secondary(location, containers, [files[m.name] for m in loose.members], scratch)
    shared = Holder("", lambda _: folder, ReadOptions())
    entries = [
        Entry(shared if isinstance(file, Path) else replace(shared, remote=file), member)
        for member in loose.members
        for file in [files[member.name]]
    ]
    return Catalogue(location, entries, loose.left_out)


@dataclass(frozen=True)
class _LooseFiles:
    label: str
    files: Mapping[str, File]

    def scan(self) -> Contents:
        # The size of a local file is checked when it is read, which saves a system call.
        sizes = {n: 0 if isinstance(file, Path) else file.size for n, file in self.files.items()}
        return pick_images(self.label, (Member(name, 0, size) for name, size in sizes.items()))

    def read(self, members: Sequence[Member]) -> Iterator[bytes]:
        for member in members:
            name = names.join(self.label, member.name)
            with reading(name), open_file(self.files[member.name]) as file:
                limits.check_bytes(name, file.seek(0, os.SEEK_END), limits.MAX_IMAGE_BYTES)
                file.seek(0)
                data = file.read()
            yield data


def _check_secondary(
    location: str, containers: Mapping[str, File], loose: Sequence[File], scratch: Path
) -> None:
    """Beside loose images, a container is mostly labels, statistics or a copy, and is left out.

    But a dataset's preview pictures must not be scored in place of the dataset.
    """
    if sum(map(size_of, containers.values())) < sum(map(size_of, loose)):
        return
    held = 0
    for name, file in containers.items():
        with suppress(BadInput):
            held += len(
                _catalogue_containers(location, {name: file}, 0, ReadOptions(), scratch).entries
            )
        if held > len(loose):
            raise BadInput(
                f"{location} holds {len(loose):,} image files, and more images inside {name}. "
                "Give a file or folder that holds only the set that you mean."
            )


def _catalogue_containers(
    location: str,
    containers: Mapping[str, File],
    left_out: int,
    options: ReadOptions,
    scratch: Path,
) -> Catalogue:
    entries: list[Entry] = []
    ranges: dict[tuple[float, float], str] = {}
    for name in sorted(containers, key=names.sort_key):
        label, file = names.join(location, name), containers[name]
        format_name = label
        with reading(label), ExitStack() as stack:
            source = stack.enter_context(open_file(file))
            if plain := unpack(label, label, source, options, scratch, not isinstance(file, Path)):
                file, format_name = plain, plain.name
            contents = _open_container(file, format_name, label, options, stack).scan()
        holder = Holder(
            name,
            partial(_open_container, file, format_name, label, contents.options),
            contents.options,
            None if isinstance(file, Path) else file,
        )
        entries += (Entry(holder, member) for member in contents.members)
        left_out += contents.left_out
        limits.check_count(location, len(entries))
        if contents.options.value_range:
            ranges[contents.options.value_range] = label
    if len(ranges) > 1:
        raise BadInput(
            f"{' and '.join(ranges.values())} seem to have different ranges of values. "
            "State the range with --value-range LOW,HIGH (or --reference-value-range)."
        )
    return Catalogue(location, entries, left_out)


def _open_container(
    file: File, name: str, label: str, options: ReadOptions, stack: ExitStack
) -> Container:
    return open_container(name, label, stack.enter_context(open_file(file)), options)
