"""A bounded folder on each node that holds attachments and downloaded weights."""

import atexit
import errno
import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from fidfleet_storage.blobs.bundles import Files
from fidfleet_storage.blobs.eviction import Evictor
from fidfleet_storage.digest import make_id
from fidfleet_storage.errors import BadInput, WorkerUnusable
from fidfleet_storage.records.sets import Attachment

_SCRATCH_SECONDS = 7 * 86_400
_DISK_FULL = errno.ENOSPC, errno.EDQUOT

T = TypeVar("T")


@dataclass(frozen=True)
class Cache:
    """A folder of cached files, shared by the processes of a node. Entries appear atomically.

    Attributes:
        root: The folder.
        limit_bytes: The size beyond which idle attachments are evicted, before more is written.
    """

    root: Path
    limit_bytes: int

    @cached_property
    def writable_root(self) -> Path:
        """`root`, or if that is read-only, a temporary folder that lasts as long as this process.

        A container image or a shared disk may provide the weights in a read-only cache.
        """
        with self.writing():
            try:
                self.root.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=self.root).close()
            except OSError as error:
                if error.errno in _DISK_FULL and self.root.is_dir():
                    return self.root  # evicting may yet make room
                if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                    raise
                temporary = tempfile.mkdtemp(prefix="fidfleet-")
                atexit.register(shutil.rmtree, temporary, ignore_errors=True)
                return Path(temporary)
        return self.root

    @contextmanager
    def attachment(self, wanted: Attachment, files: Callable[[], Files]) -> Iterator[Path]:
        """Yield an attachment's local path, which no process evicts until the block ends.

        `files` is called to fetch it if it is not cached.
        """
        evictor = Evictor(self.writable_root, self.limit_bytes)
        entry = evictor.folder / make_id(asdict(wanted))
        with ExitStack() as hold:
            self.with_room(lambda: hold.enter_context(evictor.holding(entry.name)))
            self.ensure(entry, lambda staging: _unpack(files(), wanted, staging, evictor))
            yield entry / wanted.name

    def ensure(self, entry: Path, fill: Callable[[Path], None]) -> None:
        """Create the folder `entry` exactly once, however many processes ask for it.

        `fill` writes the contents into a temporary folder, which is then renamed to `entry`.
        """
        if not entry.exists():
            self.with_room(lambda: _create(entry, fill))

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yield a temporary folder on the cache's disk, since /tmp is often held in memory."""
        root = self.writable_root
        with self.writing():
            for stale in root.glob("scratch-*"):  # left by a killed process
                with suppress(FileNotFoundError):
                    if time.time() - stale.stat().st_mtime > _SCRATCH_SECONDS:
                        shutil.rmtree(stale, ignore_errors=True)
            Evictor(root).free_disk()
        folder = self.with_room(lambda: tempfile.TemporaryDirectory(prefix="scratch-", dir=root))
        with folder as path:
            yield Path(path)

    def with_room(self, write: Callable[[], T]) -> T:
        """Call `write`, which puts something on the cache's disk, and return its result.

        If the disk or a quota fills up, all idle attachments go, and `write` is called once more.
        """
        with self.writing():
            try:
                return write()
            except OSError as error:
                if error.errno not in _DISK_FULL:
                    raise
            Evictor(self.writable_root).free_disk(math.inf)
            return write()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turn an `OSError` in the block, such as a full disk, into `WorkerUnusable`."""
        try:
            yield
        except OSError as error:
            raise WorkerUnusable(
                f"Cannot write to the cache {self.root}: {error.strerror}. "
                "Free some space there, or set FIDFLEET_CACHE to another folder."
            ) from error


def make_room_in(scratch: Path) -> int:
    """Evict attachments if a `Cache.scratch` folder is short of room. Return the free bytes."""
    Evictor(scratch.parent).free_disk()
    return shutil.disk_usage(scratch).free


def _create(entry: Path, fill: Callable[[Path], None]) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(entry.with_name(f".{entry.name}.lock")):
        if entry.exists():
            return
        staging = entry.with_name(f".{entry.name}.draft")
        shutil.rmtree(staging, ignore_errors=True)  # left by a process that was killed
        staging.mkdir()
        try:
            fill(staging)
            staging.rename(entry)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _unpack(files: Files, wanted: Attachment, staging: Path, evictor: Evictor) -> None:
    may_evict = True
    for name, pieces in files:
        path = staging / wanted.name / name if wanted.folder else staging / wanted.name
        if not path.resolve().is_relative_to(staging.resolve()):
            raise BadInput(f"{wanted.name} holds the unsafe name {name!r}. Submit it again.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            for piece in pieces:  # the whole size is not known in advance
                may_evict = evictor.reserve(len(piece), may_evict)
                file.write(piece)
            file.flush()
            os.fsync(file.fileno())
