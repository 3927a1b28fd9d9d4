"""A lazy, ordered map that prefetches a bounded number of results in threads."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")


def prefetch_map(
    function: Callable[[A], B],
    items: Iterable[A],
    ahead: int,
    share: Callable[[A], float] = lambda item: 0,
    threads: int | None = None,
) -> Generator[B]:
    """Like `map`, with up to `ahead` calls running while the caller uses an earlier result.

    `share` gives the fraction of a memory budget that an item takes. The shares of the prefetched
    items add up to at most 1, except that an item which is larger than that still runs.
    With fewer `threads` than `ahead`, the other calls wait in a queue.
    """
    pool = ThreadPoolExecutor(threads or ahead)
    started: deque[tuple[Future[B], float]] = deque()
    try:
        for item in items:
            needed = share(item)
            while needed and started and needed + sum(taken for _, taken in started) > 1:
                yield started.popleft()[0].result()
            started.append((pool.submit(copy_context().run, function, item), needed))
            if len(started) > ahead:
                yield started.popleft()[0].result()
        while started:
            yield started.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)
