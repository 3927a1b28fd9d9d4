"""Simulated machines that run the real dispatcher, `follow`, `TaskRunner`, supervisor and reduce.

What stands in for the real thing is Celery, and the generator with its network.
"""

import json
import logging
import random
from collections import Counter
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import redis
import scipy.linalg
import torch

import fidfleet.monitor.snapshot  # `install` needs these two imported
import fidfleet_workers.shard.parts  # noqa: F401
from fidfleet.config.option_sets import RUN
from fidfleet.dispatch import dispatcher, leader
from fidfleet.dispatch.follow import follow
from fidfleet.metrics.registry import find_metric, sample_outputs_of
from fidfleet.plan.generated import with_count
from fidfleet.plan.job import assemble_job
from fidfleet.plan.stager import InputStager
from fidfleet.progress import Progress
from fidfleet.run.fleet_executor import FleetExecutor
from fidfleet.run.reduce import reduce_round
from fidfleet.workspace import Workspace
from fidfleet_storage.errors import Unavailable
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.records.result import Provenance, Result
from fidfleet_storage.records.sets import Generator, ImageSet
from fidfleet_workers.fleet import broker, supervisor, tasks
from fidfleet_workers.fleet.state import HEARTBEAT_SECONDS, Task
from fidfleet_workers.generators.user_code import CodePolicy
from fidfleet_workers.networks.protocols import find_protocol
from fidfleet_workers.shard.extraction import Extracted, ShardResult
from simulation.clock import Event, Machine, Process, clock, install
from simulation.services import Services

SHARD, BATCH, SHARD_SECONDS = 1000, 50, 10
_POLL_SECONDS = 0.25


def features(seed, indices):
    """Four features for each sample, which depend only on the seed and the sample's index."""
    waves = np.outer(np.asarray(indices) + 1.0, [0.37, 1.91, 2.71, 5.03]) * (1 + seed / 7)
    return (np.sin(waves) + seed / 100).astype(np.float32)


def expected_fid(job):
    """From the textbook formula."""
    a, b = (
        features(each.generator.seed, range(each.count)).astype(float)
        for each in (job.samples, job.reference)
    )
    first, second = np.cov(a.T), np.cov(b.T)
    root = scipy.linalg.sqrtm(first @ second).real
    return ((a.mean(0) - b.mean(0)) ** 2).sum() + np.trace(first + second - 2 * root)


def simulate(scenario, url, seed=0):
    """Return `scenario(fleet)`, for a new fleet on the Redis server at `url`, which is wiped."""
    services, client = Services(), redis.Redis.from_url(url, decode_responses=True)
    client.flushall()
    random.seed(seed)
    with ExitStack() as patches:
        install(patches)
        for owner, name, value in (
            (broker, "connect", services.connect(client.connection_pool)),
            (tasks, "open_store", lambda url: services),
            (supervisor, "open_store", lambda url: services),
            (leader, "send", services.send),
            (leader, "celery_app", lambda url: ExitStack()),
            (dispatcher, "_TICK_SECONDS", _POLL_SECONDS),
            (logging.Logger, "isEnabledFor", lambda self, level: False),
        ):
            patches.enter_context(patch.object(owner, name, value))
        return clock.run(lambda: scenario(Fleet(seed, url, client, services)))


class Fleet:
    def __init__(self, seed, url, client, services):
        self.random, self.services, self.redis = random.Random(seed), services, client
        self._settings = {"broker": url, "time_limit": 1800}
        self.workspace = self.connect()
        self._store_id = self.workspace.store_id
        self.workers, self.dispatchers, self.jobs, self.awaited = [], [], [], {}
        self.images_made, self._names = Counter(), Counter()

    def connect(self, **settings):
        workspace = Workspace(RUN.parse(self._settings | settings), self.services)
        if hasattr(self, "_store_id"):
            workspace.store_id = self._store_id
        return workspace

    def machine(self, kind):
        self._names[kind] += 1
        return Machine(f"{kind}-{self._names[kind]:03d}")

    def add_worker(self):
        self.workers.append(Worker(self))
        return self.workers[-1]

    def add_dispatcher(self):
        self.dispatchers.append(process := Process(self.machine("dispatcher")))
        clock.start(lambda: dispatcher.Dispatcher(self.connect()).run(Event()), process)
        return process

    def submit(
        self,
        seed,
        count,
        is_awaited=False,
        reference_count=2 * SHARD,
        precision="float32",
        **settings,
    ):
        """Open a job. All share one reference."""

        def generated(seed, count):
            empty = ImageSet("", f"set {seed}", "generated", (), Generator("simulated:load", seed))
            return with_count(empty, count, SHARD)

        sets = generated(seed, count), generated(0, reference_count)
        job = assemble_job(
            [find_protocol("tiny").pin(None, precision)], [find_metric("fid")], *sets, False
        )
        workspace = self.connect(**settings)
        workspace.log.record_job(job)
        with ExitStack() as lifetime:
            stager = InputStager(workspace, Progress(False), lifetime)
            round_ = FleetExecutor(stager).submit(job, list(job.work()))
        self.jobs.append(job)

        def wait():
            self.awaited[round_] = follow(self.connect(), round_, Progress(False))

        if is_awaited:
            self.awaited[round_] = None
            clock.start(wait, Process(self.machine("client")))
        return job

    def status(self):
        return fidfleet.monitor.snapshot.FleetObserver(self.workspace).snapshot()

    def wait_for_jobs(self, seconds):
        """Return whether every job ended, and every waiting client returned, in time."""
        deadline = clock.now + seconds
        while self.workspace.log.open_rounds() or None in self.awaited.values():
            if clock.now > deadline:
                return False
            clock.sleep(0.5)
        return True

    def verdicts(self):
        """For each job, "right", "wrong", "stuck" or "lost"."""
        found = []
        for job in self.jobs:
            stored = documents.find(self.services, keys.result(job.id), Result)
            results = [stored, *(got for each, got in self.awaited.items() if each.job == job.id)]
            if self.workspace.log.has_open_round(job.id) or None in results[1:]:
                found.append("stuck")
            elif stored is None:
                found.append("lost")
            else:
                is_right = all(abs(e.fid / expected_fid(job) - 1) < 1e-6 for e in results)
                found.append("right" if is_right else "wrong")
        return found


class Worker:
    """A parent and its child, between which this does what Celery does."""

    def __init__(self, fleet):
        self._fleet, self.machine = fleet, fleet.machine("worker")
        self.parent, self.child, self.task = Process(self.machine), None, None
        self.is_deaf = False
        self.name, inputs = self.machine.name, fleet.connect().inputs
        self._config = tasks.WorkerConfig(
            self.name, inputs, "cpu", False, ("default",), CodePolicy(), None, None
        )
        self.broker = fleet.connect().broker
        self._supervisor = supervisor.Supervisor(self._config, self.broker)
        clock.start(self._supervise, self.parent)

    def kill(self):
        for process in filter(None, [self.parent, self.child]):
            process.is_dead = True

    def stop(self):
        self.kill()
        clock.start(self._supervisor.hand_back, Process(self.machine))

    def _supervise(self):
        while True:
            if timed_out := bool(self.task and clock.now > self._deadline):
                self.child.is_dead = True
            if not self.child or self.child.is_dead:
                if self.task:
                    self._supervisor.report_death(self.task, "Its process died", timed_out)
                self.child, self.task = Process(self.machine), None
                clock.start(self._take_tasks, self.child)
            self._supervisor.heartbeat()
            clock.sleep(HEARTBEAT_SECONDS)

    def _take_tasks(self):
        own = self._fleet.connect().broker
        hooks = tasks.MetricHooks(reduce_round, sample_outputs_of)
        runner = tasks.TaskRunner(self._config, own, hooks)
        runner._shard_runner = SimpleNamespace(
            prepare=lambda protocols: None, memory=lambda: 0, compute=self._compute
        )
        while True:
            with suppress(Unavailable):
                while not self.is_deaf and (message := own._redis.rpop(own.inbox(self.name))):
                    task, time_limit = json.loads(message)
                    self.task = documents.from_json(Task, task)
                    self._deadline = clock.now + time_limit
                    runner.run(self.task, lambda outcome, reason: None)
                    self.task = None
            clock.sleep(_POLL_SECONDS)

    def _compute(self, work, protocols, batch_size, on_progress, declared):
        shard, pace = work.shard, SHARD_SECONDS / SHARD * random.uniform(0.9, 1.1)
        for done in range(0, shard.count, BATCH):
            on_progress(done)
            clock.sleep(None if clock.process.is_hung else BATCH * pace * self.machine.slowness)
            self._fleet.images_made[self.name] += BATCH
        on_progress(shard.count)
        rows = torch.from_numpy(features(work.images.generator.seed, shard.indices))
        tf32 = frozenset(each.id for each in protocols if each.precision == "auto")
        extracted = Extracted(
            dict.fromkeys(work.outputs, rows), Counter({"8x8": shard.count}), tf32
        )
        return ShardResult.of(work.images.label, shard, extracted, Provenance("cpu", {}, {}))
