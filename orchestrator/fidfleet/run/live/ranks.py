"""Runs a step on every rank of a training job, and gives each rank all the outcomes."""

import ctypes
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from fidfleet_storage.errors import BadInput, FidfleetError, JobFailed, WorkerUnusable, describe
from fidfleet_workers.live.datasets import Share

T = TypeVar("T")

_TIMEOUT = timedelta(hours=3)  # for the slowest rank's step. A rank that dies is noticed at once.
_FAILED_RANK_WAITS_SECONDS = 15
_STATUS_BYTES = 2048
_ERRORS = BadInput, WorkerUnusable, JobFailed

_groups: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


class Ranks:
    """The processes that score together. Without `together`, that is this process alone.

    Every rank must call the same methods in the same order. They talk over a gloo group of their
    own, whatever the job's backend, so that no message takes GPU memory or is mistaken for one of
    the model's.
    """

    def __init__(self, together: bool) -> None:
        self.share = Share()
        if together and world_size() > 1:
            self.share = Share(distributed.get_rank(), world_size())
        elif together and os.environ.get("WORLD_SIZE", "1") != "1":
            raise BadInput(
                "distributed=True needs a process group. First call "
                "torch.distributed.init_process_group(), or let your trainer do so."
            )
        self.rank, self.count, self.is_first = (
            self.share.rank,
            self.share.ranks,
            not self.share.rank,
        )

    def each(self, step: Callable[[], T]) -> list[T]:
        """Run `step` on every rank, and return all their values. If it fails on any, raise on all.

        `step` must not itself call a method of this class.
        """
        if self.count == 1:
            return [step()]
        group = _gloo_group()
        try:
            value = step()
        except Exception as error:
            _report(group, error)
            raise
        values: list[Any] = [None] * self.count
        with _communicating():
            exchange, statuses = _share_status(group, "")
            exchange.wait()
            for rank, status in enumerate(statuses):
                if text := bytes(status.numpy()).rstrip(b"\0").decode(errors="ignore"):
                    raise _ERRORS[int(text[0])](f"Rank {rank}: {text[1:]}")
            distributed.all_gather_object(values, value, group)
        return values

    def first(self, step: Callable[[], T]) -> T:
        """Run `step` on rank 0 alone, and return its value, or raise its error, on every rank."""
        values: list[Any] = self.each(step if self.is_first else lambda: None)
        value: T = values[0]
        return value

    def here(self, step: Callable[[], T]) -> T:
        """Like `each`, but return only this rank's value, which is sent nowhere."""
        own: list[T] = []
        self.each(lambda: own.append(step()))
        return own[0]

    def check_same(self, options: Mapping[str, object]) -> None:
        """Raise `BadInput` unless every rank has the same value for each of the `options`."""
        first, *others = self.each(lambda: options)
        for rank, theirs in enumerate(others, start=1):
            for name in (name for name in (*first, *theirs) if first.get(name) != theirs.get(name)):
                raise BadInput(
                    f"With distributed=True, every rank must give the same {name}. Rank 0 has "
                    f"{first.get(name)}, and rank {rank} has {theirs.get(name)}."
                )

    def send_to_first(self, items: Iterable[T], accept: Callable[[T], object]) -> None:
        """Pass the other ranks' `items` to `accept` on rank 0, which holds one at a time."""

        def send() -> None:
            try:
                for item in items:
                    distributed.send_object_list([item], 0, _gloo_group())
            finally:
                distributed.send_object_list([None], 0, _gloo_group())

        def receive() -> None:
            failure = None
            for rank in range(1, self.count):
                while (item := _receive(rank)) is not None:
                    try:
                        accept(item)
                    except Exception as error:  # the senders would wait if it stopped receiving
                        failure = error
            if failure:
                raise failure

        with torch.inference_mode(False):
            self.each(receive if self.is_first else send)


def world_size() -> int:
    """Return the number of ranks in this process's group, or 1 if it has none."""
    is_joined = distributed.is_available() and distributed.is_initialized()
    return distributed.get_world_size() if is_joined else 1


def _gloo_group() -> Any:
    world = distributed.group.WORLD
    if world not in _groups:
        _groups[world] = distributed.new_group(backend="gloo", timeout=_TIMEOUT)
    return _groups[world]


@contextmanager
def _communicating() -> Iterator[None]:
    try:
        with torch.inference_mode(False):  # gloo's threads cannot write to inference tensors
            yield
    except RuntimeError as error:
        raise JobFailed(
            f"Another rank has ended or stopped answering ({describe(error)[:200]}). See its log."
        ) from error


def _share_status(group: Any, text: str) -> tuple[Any, list[torch.Tensor]]:
    """Start to give every rank this one's status. Return the exchange, and where all will arrive.

    The status is empty after a success, and otherwise an index into `_ERRORS` and a message.
    """
    padded = text.encode(errors="replace")[:_STATUS_BYTES].ljust(_STATUS_BYTES, b"\0")
    own = torch.frombuffer(bytearray(padded), dtype=torch.uint8)
    statuses = [torch.empty_like(own, device="cpu") for _ in range(world_size())]
    return distributed.all_gather(statuses, own, group, async_op=True), statuses


def _receive(rank: int) -> Any:
    box = [None]
    distributed.recv_object_list(box, rank, _gloo_group())
    return box[0]


def _report(group: Any, error: Exception) -> None:
    """Tell the other ranks of an error, but do not wait long for them.

    They may be stuck inside a sharded model, waiting for this rank. Then they are freed only when
    this process ends, which it cannot do while it waits for them.
    """
    kind = next((i for i, each in enumerate(_ERRORS) if isinstance(error, each)), len(_ERRORS) - 1)
    message = str(error) if isinstance(error, FidfleetError) else describe(error)
    deadline = time.monotonic() + _FAILED_RANK_WAITS_SECONDS
    with suppress(JobFailed), _communicating():  # the caller's own error says more
        exchange, statuses = _share_status(group, f"{kind}{message}")
        while not exchange.is_completed() and time.monotonic() < deadline:
            time.sleep(0.01)
        if not exchange.is_completed():
            # Freeing the group would wait for the exchange, and so keep this process from ending.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((group, exchange, statuses)))
