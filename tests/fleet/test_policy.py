"""The dispatcher's decisions, which are pure."""

from dataclasses import replace
from types import SimpleNamespace

from fidfleet.dispatch import policy
from fidfleet.dispatch.policy import JobState, assign
from fidfleet_storage import FORMAT
from fidfleet_storage.records.job import Event, Round, Submission
from fidfleet_workers.fleet.state import Fleet, Lease, Task, Trouble, Worker, WorkerInfo


def job(name, shards, events=(), time=0):
    submission = Submission(time, "default", 0, 60, None, 0)
    pending = tuple(f"{name}{index}" for index in range(shards))
    return JobState(Round(name, 1), submission, pending, shards * 1000, tuple(events))


def worker(name, running=None, inbox=(), format=FORMAT, version="0"):
    def task(shard):
        return Task(Round(shard.rstrip("0123456789"), 1), shard)

    lease = running and Lease(task(running), name, 0)
    return Worker(
        WorkerInfo(name, ("default",), "cpu", format, version), tuple(map(task, inbox)), lease
    )


def sends(jobs, *workers, now=0, slow=()):
    leases = tuple(each.running for each in workers if each.running)
    lagging = dict.fromkeys(slow, "slow")
    return [(name, task.id) for name, task in assign(jobs, Fleet(workers, leases), now, lagging)]


def test_idle_workers_are_fed_first_and_each_holds_one_task_in_reserve():
    found = sends([job("a", 9)], worker("x", "a0"), worker("y"), worker("z", "a1", ["a2"]))
    assert found[0][0] == "y"
    assert sorted(name for name, _ in found) == ["x", "y", "y"]
    assert not {"a0", "a1"} & {task for _, task in found}


def test_jobs_get_equal_shares_and_workers_stay_with_theirs():
    jobs = [job("a", 50), job("b", 60)]
    first = sends(jobs, *map(worker, "wxyz"))
    assert sorted(task[0] for _, task in first) == list("aaaabbbb")
    assert len({(name, task[0]) for name, task in first}) == 4
    assert sends(jobs, worker("x", "a0"), worker("y", "b0")) == [("x", "a1"), ("y", "b1")]


def test_a_small_job_does_not_wait_behind_a_sweep():
    sweep = [job(f"s{index}-", 50) for index in range(100)]
    assert sends([*sweep, job("small", 2, time=600)], worker("x", "s0-0"), now=600) == [
        ("x", "small0")
    ]


def test_priority_goes_first_and_a_large_job_does_not_starve():
    large, small = job("large", 50), job("small", 5, time=86_400)
    assert sends([large, small], worker("x", "other0"), now=86_400) == [("x", "large0")]
    urgent = replace(small, submission=replace(small.submission, priority=1))
    assert sends([large, urgent], worker("x", "other0"), now=86_400) == [("x", "small0")]


def test_an_idle_worker_takes_what_waits_behind_a_long_task_but_only_once():
    assert sends([job("a", 2)], worker("x", "a0", ["a1"]), worker("y"), worker("z")) == [
        ("y", "a1")
    ]
    assert (
        sends([job("a", 2)], worker("x", "a0", ["a1"]), worker("y", None, ["a1"]), worker("z"))
        == []
    )


def test_a_task_avoids_the_worker_that_it_killed_while_there_is_another():
    crashed = job("a", 1, [Event("crashed", 0, "died", "a0", "x")])
    assert sends([crashed], worker("x"), worker("y", "b0")) == [("y", "a0")]
    assert sends([crashed], worker("x")) == [("x", "a0")]


def test_a_worker_that_refused_is_asked_again_only_after_a_pause():
    refused = job("a", 1, [Event("refused", 100, "no weights", "a0", "x")])
    assert sends([refused], worker("x"), now=110) == []
    assert sends([refused], worker("x"), now=200) == [("x", "a0")]


def test_a_worker_with_another_format_gets_nothing():
    newer = worker("x", format=FORMAT + 1)
    assert sends([job("a", 1)], newer) == []


def test_only_repeated_crashes_of_one_task_fail_a_job():
    def after(kind, tasks):
        planned = SimpleNamespace(describe_task=str.upper)
        failed = policy.failure(planned, [Event(kind, 0, "why", task, "x") for task in tasks])
        return failed and (failed.task, failed.message)

    assert after("crashed", ["a0"] * 4) == ("a0", "A0 failed 4 times. why.")
    assert after("crashed", ["a0", "a1", "a2"] * 3) is None
    assert after("lost", ["a0"] * 99) is None
    assert after("refused", ["a0"] * 1000) is None


def test_a_slow_task_gets_one_more_copy_and_only_from_a_worker_with_nothing_else_to_do():
    x, y, z = worker("x", "a0"), worker("y"), worker("z")
    assert sends([job("a", 1)], x, y, z) == []
    assert sends([job("a", 1)], x, y, z, slow="x") == [("y", "a0")]
    assert sends([job("a", 2)], x, y, slow="x") == [("y", "a1")]
    assert sends([job("a", 1)], x, worker("y", "a0"), z, slow="xy") == []


def test_a_worker_that_is_set_aside_gets_nothing_and_its_task_goes_to_another():
    def stalled(name):
        return replace(worker(name, "a0"), trouble=Trouble("stalled", ""))

    assert sends([job("a", 2)], stalled("x"), worker("y")) == [("y", "a0"), ("y", "a1")]
    assert sends([job("a", 1)], *map(stalled, "vwx"), worker("y")) == []


def test_workers_stay_with_their_model_across_jobs_and_spread_over_the_models():
    cells = [replace(job(f"{model}{cell}-", 2), model=model) for model in "pq" for cell in "abc"]
    assert {(name, task[0]) for name, task in sends(cells, worker("x"), worker("y"))} == {
        ("x", "p"),
        ("y", "q"),
    }
    holder = replace(worker("x"), last=Lease(Task(Round("done", 1), "done0", "q"), "x"))
    assert [task for _, task in sends(cells, holder)] == ["qa-0", "qa-1"]
    small = replace(job("small", 1), remaining_images=100, model="r")
    assert sends([*cells, small], holder)[0] == ("x", "small0")
