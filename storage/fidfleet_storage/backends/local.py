"""A store in a folder, which several machines may share."""

import errno
import os
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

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
        # Unlike a rename, a link fails if the name is taken, also over NFS.
        return self._write(key, data, os.link)

    def replace(self, key: str, data: bytes) -> None:
        self._write(key, data, os.replace)

    def _write(self, key: str, data: bytes, publish: Callable[[Path, Path], None]) -> bool:
        path = self._root / key
        temporary = path.with_name(_TEMPORARY_PREFIX + uuid.uuid4().hex)
        with self._translating_errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with temporary.open("wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                publish(temporary, path)
            except FileExistsError:
                return False
            finally:
                temporary.unlink(missing_ok=True)
        return True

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
