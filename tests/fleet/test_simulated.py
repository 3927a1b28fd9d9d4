"""The real dispatcher and task logic on a virtual clock, where minutes take a moment."""

import os
import re
import subprocess
import sys
from functools import partial

import pytest

from fidfleet_storage import FORMAT
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.records.job import Event, Round
from fidfleet_storage.records.result import Result
from fidfleet_workers.fleet.state import WorkerInfo
from guides import ROOT
from simulation import fleet as simulated
from simulation.clock import clock
from simulation.faults import run
from simulation.fleet import SHARD, SHARD_SECONDS, simulate


@pytest.fixture
def play(redis_server):
    return partial(simulate, url=redis_server.url)


def start(fleet, workers):
    added = [fleet.add_worker() for _ in range(workers)]
    fleet.add_dispatcher()
    clock.sleep(1)
    return added


def finish(fleet, seconds=600):
    began = clock.now
    fleet.wait_for_jobs(seconds)
    assert set(fleet.verdicts()) == {"right"}
    return clock.now - began


def test_no_job_is_lost_stuck_or_wrong_and_a_seed_replays_exactly():
    def traces(*arguments):
        command = [sys.executable, ROOT / "benchmarks/simulation.py", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ)
        assert done.returncode == 0, done.stdout + done.stderr
        return re.findall(r"trace (\w+)", done.stdout)

    first, second = traces("2")
    assert first != second
    assert traces("1", "1") == [second]


def test_the_simulation_notices_a_wrong_score(redis_server, monkeypatch):
    expected = simulated.expected_fid
    monkeypatch.setattr(simulated, "expected_fid", lambda job: expected(job) * 1.00001)
    assert set(run(0, redis_server.url, faults=1).verdicts) == {"wrong"}


def test_the_simulation_notices_a_stuck_job_and_a_lost_one(play):
    def scenario(fleet):
        start(fleet, 0)
        _, lost = fleet.submit(1, SHARD), fleet.submit(2, SHARD)
        fleet.workspace.log.close(Round(lost.id, 1))
        assert (fleet.wait_for_jobs(5), fleet.verdicts()) == (False, ["stuck", "lost"])

    play(scenario)


def test_one_worker_in_sixteen_at_a_tenth_of_the_speed_costs_little(play):
    def scenario(slowness, fleet):
        start(fleet, 16)[0].machine.slowness = slowness
        fleet.submit(1, 46 * SHARD)
        return finish(fleet)

    assert play(partial(scenario, 10)) <= 1.3 * play(partial(scenario, 1))


def test_a_small_job_uses_a_large_idle_fleet_and_leaves_whole_shards(play):
    def scenario(fleet):
        start(fleet, 48)
        job = fleet.submit(1, 10 * SHARD)
        assert finish(fleet) < SHARD_SECONDS
        assert list(fleet.images_made.values()) == [SHARD // 4] * 48
        stored = fleet.services.keys(keys.SHARDS)
        assert stored == sorted(keys.output(s, w.outputs[0]) for s, w in job.work().items())
        fleet.submit(1, 11 * SHARD)
        finish(fleet)
        assert fleet.images_made.total() == 13 * SHARD

    play(scenario)


def test_a_large_job_starts_before_it_is_looked_up_and_counts_what_it_reused(play):
    def scenario(fleet):
        start(fleet, 2)
        fleet.submit(1, 2 * SHARD)
        finish(fleet)
        job = fleet.submit(1, 20_000 * SHARD)
        asked = len(fleet.services.requests)
        while fleet.images_made.total() == 4 * SHARD:
            clock.sleep(0.1)
        listed = [key for _, verb, key in fleet.services.requests[asked:] if "shards" in key]
        assert len(listed) < len(job.work()) / 100 / 2  # a request covers a hundred

    def counting(fleet):
        for each in start(fleet, 8):
            each.machine.slowness = 0.001
        fleet.submit(1, 2 * SHARD)
        finish(fleet)
        job = fleet.submit(1, 260 * SHARD)
        finish(fleet)
        counts = documents.read(fleet.services, keys.result(job.id), Result).shards
        assert (counts.computed, counts.reused) == (258, 4)

    play(scenario), play(counting)


def test_only_the_leader_reads_the_store_and_not_for_each_shard(play):
    def scenario(fleet):
        start(fleet, 20)
        fleet.add_dispatcher()
        for seed in range(1, 11):
            fleet.submit(seed, 20 * SHARD, is_awaited=True)
        clock.sleep(5)
        fleet.services.requests.clear()
        clock.sleep(20)
        assert fleet.images_made.total() > 40 * SHARD
        asked = {(who, key) for who, _, key in fleet.services.requests if "worker" not in who}
        assert asked == {("dispatcher-001", keys.OPEN)}
        fleet.services.requests.clear()
        status = fleet.status()
        assert (len(status.jobs), status.problems, status.summary_age < 2) == (10, [], True)
        assert sum(who == "operator" for who, _, _ in fleet.services.requests) < 6

    play(scenario)


def test_without_a_dispatcher_status_reads_a_few_jobs_and_says_so(play):
    def scenario(fleet):
        for seed in range(1, 101):
            fleet.submit(seed, 20 * SHARD)
        fleet.services.requests.clear()
        status = fleet.status()
        assert len(fleet.services.requests) <= 100
        assert (len(status.jobs) + status.jobs_unread, status.jobs_unread > 0) == (100, True)
        assert any("Nothing is dispatching" in each for each in status.problems)

    play(scenario)


@pytest.mark.parametrize("fault", ["forbidden", "silent", "down", "hung", "deaf"])
def test_a_worker_that_fails_is_named_and_relieved_within_a_minute_or_so(play, fault):
    def scenario(fleet):
        bad, *_ = start(fleet, 3)
        fleet.submit(1, 30 * SHARD)
        clock.sleep(25)
        if fault == "hung":
            bad.child.is_hung = True
        elif fault == "deaf":
            bad.is_deaf = True
        else:
            bad.machine.links["store"] = fault
        clock.sleep(65 if fault == "hung" else 45)
        status = fleet.status()
        assert [each.name for each in status.workers if each.set_aside] == [bad.name]
        assert any(f"{bad.name} is set aside" in each for each in status.problems)
        finish(fleet, 150)

        bad.machine.links["store"], bad.is_deaf = "up", False
        clock.sleep(70)
        before = fleet.images_made[bad.name]
        fleet.submit(2, 6 * SHARD)
        finish(fleet)
        assert (fleet.images_made[bad.name] > before, fleet.status().problems) == (True, [])

    play(scenario)


def test_a_leader_that_loses_the_store_gives_way(play):
    def scenario(fleet):
        start(fleet, 2)
        fleet.add_dispatcher()
        fleet.dispatchers[0].machine.links["store"] = "silent"
        fleet.submit(1, 2 * SHARD)
        finish(fleet, 60)

    play(scenario)


def test_a_lookup_that_times_out_and_then_answers_loses_no_shard(play):
    def scenario(fleet):
        for each in start(fleet, 8):
            each.machine.slowness = 0.001
        fleet.submit(1, 300 * SHARD)
        scan, calls = fleet.services.scan, []

        def slow_scan(prefixes):
            if len(prefixes) > 1:  # the first ends the time for loading, and the second is given up
                calls.append(prefixes)
                clock.sleep({1: 2, 2: 31, 3: 5}.get(len(calls), 0))
            return scan(prefixes)

        fleet.services.scan = slow_scan
        finish(fleet, 200)
        assert len(calls) > 3

    play(scenario)


def test_a_new_leader_reads_a_job_with_thousands_of_events(play):
    def scenario(fleet):
        round_ = Round(fleet.submit(1, SHARD).id, 1)
        for number in range(2000):
            event = Event("refused", 0, "No weights.", worker=f"gone-{number}")
            documents.write(fleet.services, f"{keys.events(round_)}{number}.json", event)
        start(fleet, 2)
        finish(fleet, 60)

    play(scenario)


def test_losing_the_workers_of_many_parts_at_once_is_no_attempt_at_their_shard(play):
    def scenario(fleet):
        workers = start(fleet, 18)
        fleet.submit(1, SHARD)
        clock.sleep(1.2)
        assert all(each.task.part for each in workers)
        for each in workers:
            each.child.is_dead = True
        finish(fleet)

    play(scenario)


def test_a_cancelled_job_is_not_sent_for_ever_by_a_leader_that_cannot_see_the_store(play):
    def scenario(fleet):
        start(fleet, 2)
        round_ = Round(fleet.submit(1, 20 * SHARD).id, 1)
        clock.sleep(2)
        fleet.dispatchers[0].machine.links["store"] = "forbidden"
        fleet.workspace.log.record(round_, "cancelled", "")
        clock.sleep(30)
        assert sum(key == keys.marker(round_) for _, _, key in fleet.services.requests) < 12
        assert any("403" in problem for problem in fleet.status().problems)

    play(scenario)


def test_a_job_says_that_its_only_worker_has_another_format(play):
    def scenario(fleet):
        start(fleet, 0)
        fleet.workspace.broker.announce(WorkerInfo("newer", ("default",), "cpu", FORMAT + 1, "9.0"))
        fleet.submit(1, SHARD)
        clock.sleep(2)
        (problem,) = fleet.status().problems
        assert "another storage format. They have release 9.0" in problem

    play(scenario)


def test_an_exact_job_does_not_take_a_shard_of_tf32_for_its_own(play):
    def scenario(fleet):
        start(fleet, 1)
        fleet.submit(1, SHARD, precision="auto", priority=1)
        exact = fleet.submit(2, SHARD)
        finish(fleet)
        assert fleet.workspace.store.keys(keys.events(Round(exact.id, 1))) == []

    play(scenario)
