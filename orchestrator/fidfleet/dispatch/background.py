"""Runs a dispatcher's calls to the store in threads, so that a slow one never holds it up."""

from collections import deque
from collections.abc import Callable
from functools import partial
from multiprocessing.pool import ThreadPool
from typing import TypeVar

from fidfleet_storage.errors import FidfleetError

T = TypeVar("T")

THREADS = 32


class Background:
    """Runs functions in threads, and hands their outcomes back to the thread that calls `deliver`.

    Unlike a `ThreadPoolExecutor`, it lets the process exit while a call is still hanging.
    """

    def __init__(self) -> None:
        self._pool = ThreadPool(THREADS)
        self._outcomes: deque[Callable[[], None]] = deque()

    def run(
        self,
        work: Callable[[], T],
        then: Callable[[T], None],
        failed: Callable[[FidfleetError], None],
    ) -> None:
        """Start `work`. A later `deliver` passes its result to `then`, or its error to `failed`."""

        def handle(error: BaseException) -> None:
            if not isinstance(error, FidfleetError):
                raise error
            failed(error)

        self._pool.apply_async(
            work,
            callback=lambda result: self._outcomes.append(partial(then, result)),
            error_callback=lambda error: self._outcomes.append(partial(handle, error)),
        )

    def deliver(self) -> None:
        """Handle the outcomes of the calls that have ended."""
        for _ in range(len(self._outcomes)):
            self._outcomes.popleft()()

    def close(self) -> None:
        """Drop the calls that have not started. Those that have are left to end."""
        self._pool.terminate()
