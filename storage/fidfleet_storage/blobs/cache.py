"""A bounded folder on each node that holds attachments and downloaded weights."""

import atexit
import errno
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from filelock import FileLock

from fidfleet_storage.blobs.bundles import Files
from fidfleet_storage.digest import make_id
from fidfleet_storage.errors import BadInput, WorkerUnusable
from fidfleet_storage.records.sets import Attachment

# Entries used this recently are not evicted, because another process may still be loading them.
_IN_USE_SECONDS = 15 * 60
_SCRATCH_SECONDS = 7 * 86_400


@dataclass(frozen=True)
class Cache:
    """A folder of cached files, shared by the processes of a node. Entries appear atomically.

    Attributes:
        root: The folder.
        limit_bytes: The size beyond which the least recently used attachments are evicted.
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
                if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                    raise
                temporary = tempfile.mkdtemp(prefix="fidfleet-")
                atexit.register(shutil.rmtree, temporary, ignore_errors=True)
                return Path(temporary)
        return self.root

    def attachment(self, wanted: Attachment, files: Callable[[], Files]) -> Path:
        """Return an attachment's local path. `files` is called to fetch it if it is not cached."""
        entry = self.writable_root / "attachments" / make_id(asdict(wanted))
        self.ensure(entry, lambda staging: _unpack(files(), wanted, staging))
        with self.writing():
            os.utime(entry)
            self._evict(entry.parent)
        return entry / wanted.name

    def ensure(self, entry: Path, fill: Callable[[Path], None]) -> None:
        """Create the folder `entry` exactly once, however many processes ask for it.

        `fill` writes the contents into a temporary folder, which is then renamed to `entry`.
        """
        if entry.exists():
            return
        with self.writing():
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

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yield a temporary folder on the cache's disk, since /tmp is often held in memory."""
        with self.writing():
            for stale in self.writable_root.glob("scratch-*"):  # left by a killed process
                with suppress(FileNotFoundError):
                    if time.time() - stale.stat().st_mtime > _SCRATCH_SECONDS:
                        shutil.rmtree(stale, ignore_errors=True)
            folder = tempfile.TemporaryDirectory(prefix="scratch-", dir=self.writable_root)
        with folder as path:
            yield Path(path)

    def _evict(self, folder: Path) -> None:
        with FileLock(folder / ".trim.lock"):
            total = 0
            for entry in sorted(folder.glob("[!.]*"), key=os.path.getmtime, reverse=True):
                total += sum(path.stat().st_size for path in entry.rglob("*") if path.is_file())
                idle = time.time() - entry.stat().st_mtime
                if total > self.limit_bytes and idle > _IN_USE_SECONDS:
                    # Renamed first, so that no process ever finds half an entry.
                    shutil.rmtree(entry.rename(tempfile.mkdtemp(prefix=".old-", dir=folder)))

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


def _unpack(files: Files, wanted: Attachment, staging: Path) -> None:
    for name, pieces in files:
        path = staging / wanted.name / name if wanted.folder else staging / wanted.name
        if not path.resolve().is_relative_to(staging.resolve()):
            raise BadInput(f"{wanted.name} holds the unsafe name {name!r}. Submit it again.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
