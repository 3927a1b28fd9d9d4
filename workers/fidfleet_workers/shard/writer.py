"""Stores a finished shard in a thread, while the device computes the next one."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from contextvars import copy_context

from fidfleet_storage.backends.store import Store


class BackgroundWriter:
    """Writes finished shards to the store in a background thread.

    It holds at most one shard, so that a slow store delays computing and does not fill memory.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    @property
    def busy(self) -> bool:
        """Whether a shard is still being written."""
        return bool(self._writing and not self._writing.done())

    def write(
        self,
        store: Store,
        objects: Iterable[tuple[str, bytes]],
        within: AbstractContextManager[None] | None = None,
        on_taken: Callable[[], None] = lambda: None,
    ) -> None:
        """Wait for the previous shard, and start writing this one.

        Args:
            store: Where to write.
            objects: Each key with its bytes. A lazy iterable is consumed in the thread.
            within: A context that the thread enters around the writing. It may handle errors.
            on_taken: Called when another process has written a key first. It may raise.
        """

        def write_all() -> None:
            with within or nullcontext():
                for key, data in objects:
                    if not store.create(key, data):
                        on_taken()

        self.wait()
        self._writing = self._thread.submit(copy_context().run, write_all)

    def wait(self) -> None:
        """Return once everything has been written, or raise the error that prevented it."""
        if writing := self._writing:
            self._writing = None
            writing.result()
