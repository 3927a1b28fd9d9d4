"""One shard of images on this machine: hashed on all cores, and read only once where possible."""

import hashlib
import threading
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, repeat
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


class LocalShard:
    """The images of one shard, which can be read again and are then checked for changes.

    Args:
        index: The whole set.
        entries: The shard's part of it.
        threads: The number of threads that read.
    """

    def __init__(self, index: ImageIndex, entries: Sequence[Entry], threads: int) -> None:
        self._index, self._entries, self._threads = index, entries, threads
        self._sizes, self._checksums = array("Q"), array("I")
        self._held: list[ImageFile | None] = []

    def hash(self, reader: ImageIndex, headers: HeaderChecks, hold: bool) -> list[bytes]:
        """Read the images through `reader`, check their headers, and return each one's SHA-256.

        With `hold`, they stay in memory until `images` yields them or `release` is called.
        """
        room, lock = MAX_HELD_BYTES * hold, threading.Lock()

        def hash_one(file: ImageFile) -> tuple[bytes, int, int, ImageFile | None]:
            nonlocal room
            digest, size = hashlib.sha256(), file.size
            for piece in file.pieces:
                digest.update(piece)
            headers.check(file)
            with lock:
                room -= size
                held = file if room >= 0 else None
            return digest.digest(), size, _checksum(file), held

        found = self._in_threads(hash_one, reader.read(self._entries), repeat(0))
        digests, sizes, checksums, held = zip(*found, strict=True)
        self._sizes, self._checksums = array("Q", sizes), array("I", checksums)
        self._held = list(held) if hold else []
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
        again = self._in_threads(lambda file: (file, _checksum(file)), contents, sizes)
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

        `sizes` are the bytes that each result will take, as far as they are known.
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

        done = prefetch_map(run, tasks(), self._threads, lambda task: task[1] / _PREFETCH_BYTES)
        return chain.from_iterable(done)


def _checksum(file: ImageFile) -> int:
    """A CRC, which notices a change as surely as is needed here, at a tenth of SHA-256's cost."""
    return crc32(file.pieces[-1])
