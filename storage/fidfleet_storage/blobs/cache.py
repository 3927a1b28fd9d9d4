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

# Another process on this node may still be loading from an entry that it has just asked for.
_IN_USE_SECONDS = 15 * 60
_SCRATCH_SECONDS = 7 * 86_400


@dataclass(frozen=True)
class Cache:
    """Entries appear whole. Past `limit_bytes` the least recently used ones are removed."""

    root: Path
    limit_bytes: int

    @cached_property
    def writable_root(self) -> Path:
        """`root`, or if that is read-only, a temporary folder that lasts as long as this process.

        A container's image or a shared disk may bring the weights in a cache that is read-only.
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
        """The local path of an attachment; `files` is called only if it is not here yet."""
        entry = self.writable_root / "attachments" / make_id(asdict(wanted))
        self.ensure(entry, lambda draft: _unpack(files(), wanted, draft))
        with self.writing():
            os.utime(entry)
            self._trim(entry.parent)
        return entry / wanted.name

    def ensure(self, entry: Path, fill: Callable[[Path], None]) -> None:
        """Make the folder `entry` with `fill`, once, however many processes ask for it."""
        if entry.exists():
            return
        with self.writing():
            entry.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(entry.with_name(f".{entry.name}.lock")):
                if entry.exists():
                    return
                draft = entry.with_name(f".{entry.name}.draft")
                shutil.rmtree(draft, ignore_errors=True)  # left by a process that was killed
                draft.mkdir()
                try:
                    fill(draft)
                    draft.rename(entry)
                finally:
                    shutil.rmtree(draft, ignore_errors=True)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A temporary folder on the cache's disk, since /tmp is often held in memory."""
        with self.writing():
            for left in self.writable_root.glob("scratch-*"):  # by a process that was killed
                with suppress(FileNotFoundError):
                    if time.time() - left.stat().st_mtime > _SCRATCH_SECONDS:
                        shutil.rmtree(left, ignore_errors=True)
            folder = tempfile.TemporaryDirectory(prefix="scratch-", dir=self.writable_root)
        with folder as path:
            yield Path(path)

    def _trim(self, folder: Path) -> None:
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
        """Report a full or forbidden disk as this machine's fault."""
        try:
            yield
        except OSError as error:
            raise WorkerUnusable(
                f"Cannot write to the cache {self.root}: {error.strerror}. "
                "Make room there, or set FIDFLEET_CACHE to another folder."
            ) from error


def _unpack(files: Files, wanted: Attachment, draft: Path) -> None:
    for name, pieces in files:
        path = draft / wanted.name / name if wanted.folder else draft / wanted.name
        if not path.resolve().is_relative_to(draft.resolve()):
            raise BadInput(f"{wanted.name} holds the unsafe name {name!r}. Submit it again.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
