"""A file whose bytes are fetched in blocks, several at once while it is read in order."""

import io
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

BLOCK_BYTES = 4 << 20
_MAX_AHEAD = 16


class RangeReader(io.RawIOBase):
    """A seekable raw stream of `size` bytes, given a function that fetches a range of them.

    It fetches as many blocks ahead as it has just read in a row. So a reader that jumps or stops
    has wasted no more than it has used.
    """

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self._size, self._position = fetch, size, 0
        self._pool = ThreadPoolExecutor(_MAX_AHEAD)
        self._ahead: dict[int, Future[bytes]] = {}
        self._index, self._data, self._in_a_row = -2, b"", 0

    def readable(self) -> bool:
        """Report that the stream can be read."""
        return True

    def seekable(self) -> bool:
        """Report that the stream supports `seek`."""
        return True

    def seek(self, offset: int, whence: int = 0, /) -> int:
        """Move the position as `io.IOBase.seek` does, without making a request."""
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("negative seek position")
        self._position = position
        return position

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        """Fill `buffer` from the current position, at most to a block's end. Return the count."""
        if self._position >= self._size:
            return 0
        view: Any = memoryview(buffer).cast("B")
        index, offset = divmod(self._position, BLOCK_BYTES)
        if index != self._index:
            self._move_to(index)
        data = memoryview(self._data)[offset : offset + len(view)]
        view[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        """Close the stream, without waiting for blocks that are no longer needed."""
        self._pool.shutdown(wait=False, cancel_futures=True)
        super().close()

    def _move_to(self, index: int) -> None:
        self._in_a_row = self._in_a_row + 1 if index == self._index + 1 else 0
        stop = min(index + 1 + min(self._in_a_row, _MAX_AHEAD), -(-self._size // BLOCK_BYTES))
        started, self._ahead = self._ahead, {}
        for each in range(index + 1, stop):
            self._ahead[each] = started.get(each) or self._pool.submit(self._block, each)
        # A block that was fetched ahead may have failed in an outage that is long over.
        is_fetched = index in started and started[index].exception() is None
        self._data = started[index].result() if is_fetched else self._block(index)
        self._index = index

    def _block(self, index: int) -> bytes:
        return self._fetch(index * BLOCK_BYTES, min((index + 1) * BLOCK_BYTES, self._size))
