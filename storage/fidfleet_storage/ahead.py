"""A lazy, ordered map that works a bounded distance ahead in threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")


def map_ahead(function: Callable[[A], B], items: Iterable[A], ahead: int) -> Iterator[B]:
    """Like `map`, with up to `ahead` calls running while the caller uses an earlier result."""
    pool = ThreadPoolExecutor(ahead)
    started: deque[Future[B]] = deque()
    try:
        for item in items:
            started.append(pool.submit(copy_context().run, function, item))
            if len(started) > ahead:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
