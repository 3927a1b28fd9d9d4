"""Virtual time, and threads that take turns in a fixed order, so that a run can be replayed.

A thread is a greenlet, which runs until it sleeps or waits. `install` makes fidfleet's modules use
these in place of the standard library's.
"""

import heapq
import itertools
import os
import random
import sys
import threading
import time
import uuid
from concurrent.futures import Future
from types import SimpleNamespace
from unittest.mock import patch

from greenlet import GreenletExit, getcurrent, greenlet

EPOCH = 1_800_000_000.0


class Machine:
    """What the processes of one machine share: its clock's error, its links, and its health."""

    def __init__(self, name):
        self.name, self.skew, self.frozen_until, self.slowness = name, 0.0, 0.0, 1.0
        self.links = {"store": "up", "redis": "up"}


class Process:
    def __init__(self, machine):
        self.machine, self.is_dead, self.is_hung = machine, False, False


class Clock:
    def __init__(self):
        self.reset()

    def reset(self):
        self.now, self._due, self._order, self._threads = 1000.0, [], itertools.count(), []

    @property
    def process(self):
        """That of the running thread. A dead one goes no further, even to clean up."""
        process = getcurrent().process
        if process.is_dead:
            raise GreenletExit
        return process

    def start(self, function, process=None):
        thread = greenlet(function, parent=getattr(self, "_main", None))
        thread.process, thread.wakeup = process or self.process, None
        self._threads.append(thread)
        self.wake(thread, 0)

    def wake(self, thread, seconds):
        """Make a thread go on after `seconds`, in place of any wake-up that it was waiting for."""
        thread.wakeup = next(self._order)
        heapq.heappush(self._due, (self.now + seconds, thread.wakeup, thread))

    def sleep(self, seconds):
        """With None, it sleeps until it is woken."""
        _ = self.process
        if seconds is not None:
            self.wake(getcurrent(), seconds)
        self._main.switch()

    def run(self, function):
        """Run `function` and the threads that it starts, until it returns. Return its value."""
        self._main, outcome = getcurrent(), []
        self.start(lambda: outcome.append(function()), Process(Machine("operator")))
        try:
            while not outcome:
                self.now, wakeup, thread = heapq.heappop(self._due)
                if wakeup != thread.wakeup or thread.process.is_dead:
                    continue
                if (frozen := thread.process.machine.frozen_until - self.now) > 1e-9:
                    self.wake(thread, frozen)
                else:
                    thread.wakeup = None
                    thread.switch()
        finally:
            for thread in self._threads:
                thread.process.is_dead = True
            for thread in self._threads:
                thread.throw()
            self.reset()
        return outcome[0]


clock = Clock()


class Event:
    def __init__(self):
        self._is_set, self._waiting = False, []

    def is_set(self):
        return self._is_set

    def set(self):
        self._is_set = True
        for thread in self._waiting:
            clock.wake(thread, 0)

    def wait(self, seconds=None):
        if not self._is_set:
            self._waiting.append(getcurrent())
            clock.sleep(seconds)
            self._waiting.remove(getcurrent())
        return self._is_set


class Thread:
    def __init__(self, target, args=(), daemon=True):
        self._run, self._ended = lambda: target(*args), Event()

    def start(self):
        clock.start(lambda: (self._run(), self._ended.set()))

    def join(self):
        self._ended.wait()


class Call(Future):
    def __init__(self, function):
        super().__init__()
        self.ended = Event()
        clock.start(lambda: self._run(function))

    def _run(self, function):
        try:
            self.set_result(function())
        except Exception as error:
            self.set_exception(error)
        self.ended.set()

    def result(self):
        self.ended.wait()
        return super().result()


class Pool:
    """Stands for `ThreadPoolExecutor` and for `ThreadPool`. Their users bound their own calls."""

    def __init__(self, size):
        self._calls = []

    def submit(self, function, *arguments):
        self._calls = [call for call in self._calls if not call.done()]
        self._calls.append(Call(lambda: function(*arguments)))
        return self._calls[-1]

    def apply_async(self, function, callback, error_callback):
        self.submit(function).add_done_callback(
            lambda call: (
                error_callback(call.exception())
                if call.exception()
                else callback(Future.result(call))
            )
        )

    def shutdown(self, cancel_futures=False):
        for call in self._calls:
            call.ended.wait()

    def terminate(self):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.shutdown()


def _wall_time():
    return EPOCH + clock.now + clock.process.machine.skew


def _exit(status):
    clock.process.is_dead = True
    clock._main.switch()


def _like(module, **changes):
    return SimpleNamespace(**vars(module) | changes)


def install(patches):
    """Give virtual time and threads to fidfleet's modules, until the `ExitStack` closes."""
    stand_ins = {
        "time": _like(
            time,
            time=_wall_time,
            time_ns=lambda: round(_wall_time() * 1e9),
            monotonic=lambda: clock.now,
            sleep=clock.sleep,
        ),
        "threading": _like(threading, Thread=Thread, Event=Event),
        "uuid": _like(uuid, uuid4=lambda: uuid.UUID(int=random.getrandbits(128))),
        "os": _like(os, _exit=_exit),
        "ThreadPoolExecutor": Pool,
        "ThreadPool": Pool,
    }
    for name, module in list(sys.modules.items()):
        if name.startswith(("fidfleet", "tenacity")):
            for attribute in stand_ins.keys() & vars(module).keys():
                patches.enter_context(patch.object(module, attribute, stand_ins[attribute]))
