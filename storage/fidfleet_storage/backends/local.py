"""A store in a folder, which several machines may share."""

import errno
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from fidfleet_storage.backends.write_id import current_write
from fidfleet_storage.errors import Missing, Unavailable, WorkerUnusable
from fidfleet_storage.records.objects import StoredObject

_TRANSIENT = {errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EMFILE}
_TEMPORARY_PREFIX = ".unfinished-"
_PREFIXES_IN_A_SCAN = 1000

T = TypeVar("T")


class LocalStore:
    """Implements `Store` with one file for each object, under the folder `root`."""

    def __init__(self, root: Path) -> None:
        self._root = root.expanduser().absolute()
        self.url = str(self._root)

    def create(self, key: str, data: bytes) -> bool:
        path, write = self._root / key, current_write()
        temporary = path.with_name(_TEMPORARY_PREFIX + write.id)
        with self._translating_errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            # If `_is_linked` fails too, the temporary file stays, for a retry to ask again.
            try:
                if not (write.is_retry and _is_linked(temporary)):
                    _write_file(temporary, data)
                    # Unlike a rename, a link fails if the name is taken, also over NFS.
                    os.link(temporary, path)
            except BaseException as error:
                # Over NFS, a link whose reply was lost is reported as failed although it was made.
                created = _is_linked(temporary)
                _discard(temporary)
                if isinstance(error, FileExistsError) or (created and isinstance(error, OSError)):
                    return created
                raise
            _discard(temporary)
        return True

    def replace(self, key: str, data: bytes) -> None:
        path = self._root / key
        temporary = path.with_name(_TEMPORARY_PREFIX + current_write().id)
        with self._translating_errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                _write_file(temporary, data)
                os.replace(temporary, path)
            finally:
                _discard(temporary)

    def get(self, key: str) -> bytes:
        with self._translating_errors():
            try:
                return self._looking_twice(key, Path.read_bytes)
            except FileNotFoundError:
                raise Missing(f"{key} is not in the store {self.url}.") from None

    def exists(self, key: str) -> bool:
        with self._translating_errors(), suppress(FileNotFoundError, NotADirectoryError):
            return stat.S_ISREG(self._looking_twice(key, Path.stat).st_mode)
        return False

    def keys(self, prefix: str) -> list[str]:
        with self._translating_errors():
            return sorted(self._walk(prefix))

    def objects(self, prefix: str) -> Iterator[StoredObject]:
        return self._describe(self.keys(prefix))

    def scan(self, prefixes: Sequence[str]) -> dict[str, list[StoredObject]]:
        with self._translating_errors():
            return {p: list(self._describe(self._walk(p))) for p in prefixes[:_PREFIXES_IN_A_SCAN]}

    def delete(self, key: str) -> None:
        with self._translating_errors():
            (self._root / key).unlink(missing_ok=True)

    def _describe(self, keys: Iterable[str]) -> Iterator[StoredObject]:
        for key in keys:
            with self._translating_errors(), suppress(FileNotFoundError):
                status = (self._root / key).stat()
                yield StoredObject(key, status.st_size, status.st_mtime)

    def _looking_twice(self, key: str, use: Callable[[Path], T]) -> T:
        """Call `use` on a key's path, and once more if it is not found.

        An NFS client remembers "not found" for up to a minute, unless the folder is opened again.
        """
        path = self._root / key
        with suppress(FileNotFoundError):
            return use(path)
        folder = self._root
        for name in key.split("/"):
            os.scandir(folder).close()
            folder /= name
        return use(path)

    def _walk(self, prefix: str) -> Iterator[str]:
        folder, slash, stem = prefix.rpartition("/")
        try:
            entries = list(self._looking_twice(folder, os.scandir))
        except FileNotFoundError:
            return
        for entry in entries:
            if entry.name.startswith(stem) and not entry.name.startswith(_TEMPORARY_PREFIX):
                key = folder + slash + entry.name
                yield from self._walk(key + "/") if entry.is_dir() else [key]

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = f"The store {self.url} cannot be used: {error.strerror}."
            if error.errno in _TRANSIENT:
                raise Unavailable(f"{cause} Check that its disk works and is not full.") from error
            raise WorkerUnusable(
                f"{cause} Give --store a folder that you can write, on a disk with hard links."
            ) from error


def _write_file(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _is_linked(temporary: Path) -> bool:
    """Return whether a file has a second name. Opening it makes an NFS client ask the server."""
    with suppress(FileNotFoundError), temporary.open("rb") as file:
        return os.fstat(file.fileno()).st_nlink > 1
    return False


def _discard(temporary: Path) -> None:
    with suppress(OSError):  # a leftover is harmless, and an error would hide the write's outcome
        temporary.unlink()
