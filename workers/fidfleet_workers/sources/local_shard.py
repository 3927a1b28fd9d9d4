"""One shard of images on this machine: hashed on all cores, and read only once where possible."""

import hashlib
import threading
import time
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat
from typing import TypeVar

from fidfleet_storage.blobs.bundles import Files
from fidfleet_storage.errors import BadInput
from fidfleet_storage.prefetch import prefetch_map
from fidfleet_workers.sources.container import Content, Deferred, ImageFile
from fidfleet_workers.sources.fast_decode import crc32
from fidfleet_workers.sources.header_checks import HeaderChecks
from fidfleet_workers.sources.index import Entry, ImageIndex

T = TypeVar("T")

MAX_HELD_BYTES = 512 << 20
"""The most of a shard's files that stay in memory between hashing and decoding."""

_TASK_BYTES, _TASK_IMAGES = 4 << 20, 32
_PREFETCH_BYTES = 128 << 20
_WORTH_THREADS_SECONDS = 60e-6  # for each image. Below this, threads only contend for Python's lock


class LocalShard:
    """The images of one shard, which can be read again and are then checked for changes.

    Args:
        index: The whole set.
        entries: The shard's part of it.
        threads: The number of threads that read.
    """

    def __init__(self, index: ImageIndex, entries: Sequence[Entry], threads: int) -> None:
        self._index, self._entries, self._threads = index, entries, threads
        self._sizes: Sequence[int] = ()
        self._checksums: Sequence[object] = ()
        self._checksum: Callable[[ImageFile], object] = _crc
        self._held: list[ImageFile | None] = []

    def hash(self, reader: ImageIndex, headers: HeaderChecks, hold: bool) -> list[bytes]:
        """Read the images through `reader`, check their headers, and return each one's SHA-256.

        With `hold`, they stay in memory until `images` yields them or `release` is called. Without
        it they are sure to be read again, so a CRC is noted, which is ten times quicker to check.
        """
        room, lock = MAX_HELD_BYTES * hold, threading.Lock()

        def hash_one(file: ImageFile) -> tuple[bytes, int, int, ImageFile | None]:
            nonlocal room
            headers.check(file)
            with lock:
                room -= (size := file.size)
                held = file if room >= 0 else None
            return _sha256(file), 0 if hold else _crc(file), size, held

        found = self._in_threads(hash_one, reader.read(self._entries), repeat(0))
        digests, crcs, sizes, held = zip(*found, strict=True)
        self._checksum, self._checksums = (_sha256, digests) if hold else (_crc, array("I", crcs))
        self._sizes, self._held = array("Q", sizes), list(held) if hold else []
        return list(digests)

    def release(self) -> None:
        """Free the images that are held in memory."""
        self._held = []

    def images(self) -> Iterator[ImageFile]:
        """Yield the images. Raise `BadInput` at one that has changed since it was hashed."""
        held, self._held = self._held or [None] * len(self._entries), []
        rows = [row for row, file in enumerate(held) if file is None]
        contents = self._index.read([self._entries[row] for row in rows])
        sizes = (self._sizes[row] for row in rows)
        again = self._in_threads(lambda file: (file, self._checksum(file)), contents, sizes)
        for row, file in enumerate(held):
            held[row] = None
            if file is None:
                file, checksum = next(again)
                if (file.size, checksum) != (self._sizes[row], self._checksums[row]):
                    raise BadInput(
                        f"Images in {self._index.label} changed while it was being scored. "
                        "Run the command again once they are complete."
                    )
            yield file

    def __call__(self) -> Files:
        """Return the images as the files of a bundle."""
        return ((file.name, file.pieces) for file in self.images())

    def _in_threads(
        self,
        function: Callable[[ImageFile], T],
        contents: Iterable[tuple[str, Content]],
        sizes: Iterable[int],
    ) -> Iterator[T]:
        """Finish reading each image and apply `function` to it, in order.

        `sizes` are the bytes that each result will take, as far as they are known. Threads are
        used from when that turns out to be slow, because of the files' size or of their disk.
        """

        def tasks() -> Iterator[tuple[list[tuple[str, Content]], int]]:
            task, total = [], 0
            for (name, content), size in zip(contents, sizes, strict=False):
                task.append((name, content))
                total += max(size, content.size if isinstance(content, Deferred) else len(content))
                if total >= _TASK_BYTES or len(task) == _TASK_IMAGES:
                    yield task, total
                    task, total = [], 0
            yield task, total

        def run(task: tuple[list[tuple[str, Content]], int]) -> list[T]:
            return [function(ImageFile.of(name, content)) for name, content in task[0]]

        left = tasks()
        for task in left:
            started = time.perf_counter()
            results = run(task)
            is_slow = time.perf_counter() - started > _WORTH_THREADS_SECONDS * len(results)
            yield from results
            if is_slow:
                break
        for results in prefetch_map(run, left, self._threads, lambda t: t[1] / _PREFETCH_BYTES):
            yield from results


def _sha256(file: ImageFile) -> bytes:
    digest = hashlib.sha256(file.data)
    if file.pixels is not None:
        digest.update(file.pixels.data)
    return digest.digest()


def _crc(file: ImageFile) -> int:
    return crc32(file.pieces[-1])
