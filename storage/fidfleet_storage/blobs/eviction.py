"""Removes a cache's least recently used attachments, but never one that a process is using.

A process that uses the entry NAME keeps a file `.NAME.RANDOM.hold` locked. The system unlocks it if
the process dies. Each has its own file, since filelock's portable locks are all exclusive.
"""

import math
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

# Entries also give way to keep this much of the disk free, since the store is often on it too.
MIN_FREE_BYTES = 1 << 30
# An eviction frees this share of the cache on top, so that many writes pass before the next scan.
_HEADROOM = 0.1
_MUTEX, _TOTAL = ".trim.lock", ".total"


@dataclass(frozen=True)
class Evictor:
    """Keeps the attachments of the cache in `root` within `limit_bytes`, and off a full disk.

    A file holds the running total of their sizes, so the entries are scanned only when something
    must go. Each scan corrects the total.
    """

    root: Path
    limit_bytes: float = math.inf

    @property
    def folder(self) -> Path:
        """The folder that holds the entries."""
        return self.root / "attachments"

    @contextmanager
    def holding(self, name: str) -> Iterator[None]:
        """Protect an entry, which need not exist yet, during the block."""
        self.folder.mkdir(exist_ok=True)
        path = self.folder / f".{name}.{uuid.uuid4().hex}.hold"
        lock = FileLock(path, thread_local=False)
        with self._mutex():
            lock.acquire()
        try:
            yield
        finally:
            lock.release()
            with suppress(OSError):  # the next scan removes what is left
                path.unlink()
            with suppress(OSError):
                os.utime(self.folder / name)  # the time of its last use

    def reserve(self, size: int, may_evict: bool) -> bool:
        """Count `size` bytes that are about to be written to an entry, and make room for them.

        Returns the next call's `may_evict`. It is False once the idle entries were not enough, so
        that an entry which is larger than the limit does not cost a scan for each of its pieces.
        """
        with self._mutex():
            total = self._read_total()
            if total is None or (may_evict and self._excess(total, size) > 0):
                total, may_evict = self._scan_and_evict(size)
            self._write_total(total + size)
        return may_evict

    def free_disk(self, size: float = 0) -> None:
        """Make room on the disk for `size` bytes that are no entry. Infinity evicts all it can."""
        if self._shortfall(size) > 0 and self.folder.is_dir():
            with self._mutex():
                self._write_total(self._scan_and_evict(size)[0])

    def _shortfall(self, size: float) -> float:
        return MIN_FREE_BYTES + size - shutil.disk_usage(self.root).free

    def _excess(self, total: int, size: float) -> float:
        return max(self._shortfall(size), total + size - self.limit_bytes)

    def _scan_and_evict(self, size: float) -> tuple[int, bool]:
        """Make room for `size` bytes. Return the total that stays, and whether that succeeded."""
        held, idle = self._scan()
        # A draft is measured first, because it may become the entry at any moment.
        total = sum(_size(self.folder / each) for n in held for each in (f".{n}.draft", n))
        sizes = {entry: _size(entry) for entry in idle}
        total += sum(sizes.values())
        excess = self._excess(total, size)
        target = total - excess - _HEADROOM * total if excess > 0 else total
        idle.sort(key=os.path.getmtime, reverse=True)
        while idle and total > target:
            total -= sizes[entry := idle.pop()]
            # Renamed first, so that a kill leaves no half of an entry.
            _remove(entry.rename(self.folder / f".old-{uuid.uuid4().hex}"))
        return total, total <= target

    def _scan(self) -> tuple[set[str], list[Path]]:
        """Return the held names and the idle entries, and delete what killed processes left."""
        paths = [path for path in self.folder.iterdir() if path.name not in (_MUTEX, _TOTAL)]
        held = {_owner(path) for path in paths if path.suffix == ".hold" and _is_locked(path)}
        unheld = [path for path in paths if _owner(path) not in held]
        for path in unheld:
            if path.name.startswith("."):
                _remove(path)
        return held, [path for path in unheld if not path.name.startswith(".")]

    def _read_total(self) -> int | None:
        with suppress(FileNotFoundError, ValueError):
            return int((self.folder / _TOTAL).read_bytes())
        return None

    def _write_total(self, total: int) -> None:
        # In place and at a fixed width, which needs no new block on a full disk.
        with open(os.open(self.folder / _TOTAL, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.write(b"%20d" % total)

    def _mutex(self) -> FileLock:
        """Return the lock under which holds are taken, entries evicted and the total changed."""
        return FileLock(self.folder / _MUTEX)


def _owner(path: Path) -> str:
    """Return the name of the entry that a path is, or whose hold, lock or draft it is."""
    return path.name.removeprefix(".").partition(".")[0]


def _is_locked(path: Path) -> bool:
    with suppress(Timeout), FileLock(path, timeout=0):
        return False
    return True


def _size(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.path.getsize(os.path.join(parent, name))
    return total


def _remove(path: Path) -> None:
    """Delete a file or folder. What cannot be deleted now is left to the next scan."""
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
