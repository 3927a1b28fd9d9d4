"""One seeded run: jobs arrive while faults strike, and some of the faults are never put right."""

from collections import Counter
from dataclasses import dataclass

from simulation.clock import clock
from simulation.fleet import SHARD, simulate

_FINISH_SECONDS = 1200  # after the last fault. A stall that shows no progress takes half of this
_MOST_BLOWS = 2  # to one shard, since crashes or damage fail its job by design from the fourth


@dataclass(frozen=True)
class Run:
    faults: Counter
    verdicts: Counter
    seconds: float
    images_made: int
    images_needed: int
    trace: str


def run(seed, url, faults=100):
    return simulate(lambda fleet: _run(fleet, faults), url, seed)


def _run(fleet, count):
    began, chance, striker, faults = clock.now, fleet.random, Faults(fleet), Counter()
    for _ in range(chance.randint(4, 10)):
        fleet.add_worker()
    for _ in range(chance.randint(1, 3)):
        fleet.add_dispatcher()
    while faults.total() < count:
        while len(fleet.workspace.log.open_rounds()) < chance.choice([1, 1, 1, 2, 4]):
            seed = len(fleet.jobs) + 1 if chance.random() < 0.9 else max(1, len(fleet.jobs))
            samples = SHARD * (1 + seed * 7 % 9) + seed % 3 * 150
            fleet.submit(seed, samples, chance.random() < 0.3, priority=chance.randint(0, 1))
        clock.sleep(chance.expovariate(1 / 3))
        fault = chance.choice(striker.kinds)
        if getattr(striker, fault)() is not False:
            faults[fault] += 1
    # Whatever else stays broken, there is one sound worker and one sound dispatcher.
    fleet.add_worker(), fleet.add_dispatcher()
    fleet.wait_for_jobs(_FINISH_SECONDS)
    needed = {shard: w.shard.count for job in fleet.jobs for shard, w in job.work().items()}
    return Run(
        faults,
        Counter(fleet.verdicts()),
        clock.now - began,
        fleet.images_made.total(),
        sum(needed.values()),
        fleet.services.trace.hexdigest()[:16],
    )


class Faults:
    """Each public method is a fault. It returns False if it found nothing to strike."""

    def __init__(self, fleet):
        self._fleet, self._chance, self._blows = fleet, fleet.random, Counter()
        self.kinds = [name for name in vars(Faults) if not name.startswith("_")]

    def kill_worker(self):
        self._replace_worker().kill()

    def stop_worker(self):
        self._replace_worker().stop()

    def kill_child(self):
        worker = self._worker()
        if not (worker.task and self._may_strike(worker.task.id)):
            return False
        worker.child.is_dead = True
        return True

    def hang_child(self):
        worker = self._worker()
        if not (worker.task and self._may_strike(worker.task.id)):
            return False
        worker.child.is_hung = True
        return True

    def freeze_worker(self):
        self._worker().machine.frozen_until = clock.now + self._duration()

    def slow_worker(self):
        machine = self._worker().machine
        machine.slowness = 10
        self._later(lambda: setattr(machine, "slowness", 1), may_last=True)

    def worker_403(self):
        self._cut(self._worker().machine, "store", "forbidden", may_last=True)

    def worker_loses_store(self):
        how = self._chance.choice(["down", "silent", "lossy"])
        self._cut(self._worker().machine, "store", how, may_last=True)

    def worker_loses_redis(self):
        self._cut(self._worker().machine, "redis", self._chance.choice(["down", "silent"]), True)

    def kill_dispatcher(self):
        self._fleet.dispatchers.remove(process := self._dispatcher())
        process.is_dead = True
        self._fleet.add_dispatcher()

    def freeze_dispatcher(self):
        self._dispatcher().machine.frozen_until = clock.now + self._duration()

    def dispatcher_loses_store(self):
        how = self._chance.choice(["down", "silent", "forbidden", "lossy"])
        self._cut(self._dispatcher().machine, "store", how, may_last=True)

    def dispatcher_loses_redis(self):
        self._cut(self._dispatcher().machine, "redis", self._chance.choice(["down", "silent"]))

    def skew_clock(self):
        self._chance.choice(
            [self._worker(), self._dispatcher()]
        ).machine.skew = self._chance.uniform(-7200, 7200)

    def wipe_redis(self):
        self._fleet.redis.flushall()

    def evict_key(self):
        names = sorted(self._fleet.redis.keys())
        return bool(names and self._fleet.redis.delete(self._chance.choice(names)))

    def server_down(self):
        service, how = (
            self._chance.choice(["store", "redis"]),
            self._chance.choice(["down", "silent"]),
        )
        self._cut(self._fleet.services.everyone, service, how)

    def lose_message(self):
        worker = self._worker()
        return bool(self._fleet.redis.rpop(worker.broker.inbox(worker.name)))

    def repeat_message(self):
        source, target = (each.broker.inbox(each.name) for each in (self._worker(), self._worker()))
        message = self._fleet.redis.lindex(source, 0)
        return bool(message and self._fleet.redis.lpush(target, message))

    def damage_output(self):
        data, shards = self._fleet.services.data, self._chance.choice(self._fleet.jobs[-3:]).work()
        stored = [key for key in data if key.endswith(".h5") and key.split("/")[2] in shards]
        if not (stored and self._may_strike((key := self._chance.choice(stored)).split("/")[2])):
            return False
        data[key] = data[key][:-1]
        return True

    def _worker(self):
        return self._chance.choice(self._fleet.workers)

    def _dispatcher(self):
        return self._chance.choice(self._fleet.dispatchers)

    def _replace_worker(self):
        self._fleet.workers.remove(worker := self._worker())
        self._fleet.add_worker()
        return worker

    def _may_strike(self, task):
        self._blows[task] += 1
        return self._blows[task] <= _MOST_BLOWS

    def _duration(self):
        return self._chance.choice([1, 3, 10, 30, 90]) * self._chance.uniform(0.5, 1.5)

    def _cut(self, machine, service, how, may_last=False):
        machine.links[service] = how
        self._later(lambda: machine.links.update({service: "up"}), may_last)

    def _later(self, repair, may_last):
        if not (may_last and self._chance.random() < 0.15):
            seconds = self._duration()
            clock.start(lambda: (clock.sleep(seconds), repair()))
