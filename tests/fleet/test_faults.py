"""Each fault ends in the undisturbed FID, or in the failure that the manual states."""

import json
import os
import signal
import subprocess
import time
from contextlib import closing

import pytest

import fidfleet
import servers
from cluster import Cluster, fid, until
from fidfleet.dispatch.policy import MAX_CRASHES
from fidfleet_storage.formats import keys
from fidfleet_storage.records.sets import Output
from fidfleet_workers.fleet.app import SHARD_TASK, celery_app, inbox_queue, send
from fidfleet_workers.fleet.gpus import supervise
from making import write_files
from relay import Relay


def held(cluster, job, workers, first=10):
    """Start a job, and return its submitter once a worker is stuck in the shard at sample `first`.

    With 0, that is its only shard of samples, so there is no other to show that it is slow.
    """
    (cluster.script / f"hold-{first}").touch()
    cluster.workers(workers)
    submitter = cluster.start(*job(n=40 if first else 10))
    until(lambda: cluster.starts(first) and not storing(cluster))
    return submitter


def storing(cluster):
    return [lease.task for lease in cluster.fleet().leases if lease.storing]


def store_reference(cluster, real):
    sizes = dict(shard_size=10, batch_size=10)
    fidfleet.score(real, reference=real, **sizes, store=cluster.settings["store"])


def release(cluster, first=10):
    (cluster.script / f"hold-{first}").unlink()


def kinds(cluster, submitter_result):
    return [event.kind for event in cluster.events(submitter_result["job"])]


def test_a_killed_child_costs_one_attempt(cluster, job, undisturbed):
    submitter = held(cluster, job, workers=1)
    os.kill(cluster.starts(10)[0], signal.SIGKILL)
    release(cluster)
    result = submitter.result()
    assert result["metrics"]["fid"]["value"] == undisturbed()
    assert kinds(cluster, result) == ["crashed"]
    assert [len(cluster.starts(first)) for first in (0, 10, 20, 30)] == [1, 2, 1, 1]


@pytest.mark.parametrize(("computing", "kind"), [(True, "crashed"), (False, "refused")])
def test_a_worker_goes_on_while_it_stores_and_only_a_computing_shard_is_blamed_for_its_death(
    cluster, s3_server, job, undisturbed, real, computing, kind
):
    store_reference(cluster, real)
    (cluster.script / "hold-10").touch()
    with closing(Relay(s3_server.port)) as relay:
        relay.mode = "holding"
        worker = cluster.worker(environment={"AWS_ENDPOINT_URL": relay.url})
        submitter = cluster.start(*job())
        until(lambda: storing(cluster) and cluster.starts(10))
        if not computing:  # but waiting for the upload before it
            release(cluster)
            until(lambda: cluster.fleet().workers[0].running.preparing)
        running = cluster.fleet().workers[0].running.task
        worker.family()[1].kill()
        events = until(lambda: cluster.events(running.round.job))
        assert [(event.kind, event.task) for event in events] == [(kind, running.id)]
        if computing:
            relay.mode = "up"
            release(cluster)
            assert fid(submitter) == undisturbed()
            assert cluster.events(running.round.job) == events


def test_a_long_shard_starts_once_and_moves_when_its_worker_is_killed_or_stopped(
    cluster, job, undisturbed
):
    submitter = held(cluster, job, workers=3, first=0)
    time.sleep(7)  # longer than a lease, with idle workers standing by
    assert len(cluster.starts(0)) == 1

    cluster.owner(cluster.starts(0)[0]).signal_all(signal.SIGKILL)
    until(lambda: len(cluster.starts(0)) == 2)
    stopped = cluster.owner(cluster.starts(0)[1])
    stopped.terminate()
    assert stopped.wait() == 0  # though its shard would never end
    until(lambda: len(cluster.starts(0)) == 3)
    release(cluster, 0)
    result = submitter.result()
    assert result["metrics"]["fid"]["value"] == undisturbed(n=10)
    assert kinds(cluster, result) == ["lost"]


def test_a_shard_that_lags_is_given_to_an_idle_worker_and_the_first_to_finish_wins(
    cluster, job, undisturbed
):
    submitter = held(cluster, job, workers=2)
    (cluster.script / "hold-10").write_text(str(cluster.starts(10)[0]))  # from now on, only for it
    result = submitter.result()
    assert result["metrics"]["fid"]["value"] == undisturbed()
    assert (len(cluster.starts(10)), kinds(cluster, result)) == (2, [])
    # The other worker also serves the next job meanwhile.
    assert fid(cluster.start(*job(n=10, shift=0.5))) == undisturbed(n=10, shift=0.5)
    release(cluster)
    until(lambda: not cluster.fleet().busy)
    assert sum("another worker has done it" in each.said() for each in cluster.processes) == 1


def test_a_frozen_worker_that_wakes_after_its_lease_changes_nothing(cluster, job, undisturbed):
    submitter = held(cluster, job, workers=2, first=0)
    frozen = cluster.owner(cluster.starts(0)[0])
    frozen.signal_all(signal.SIGSTOP)
    until(lambda: len(cluster.starts(0)) == 2)
    frozen.signal_all(signal.SIGCONT)
    release(cluster, 0)
    assert fid(submitter) == undisturbed(n=10)
    until(lambda: len(cluster.fleet().workers) == 2 and not cluster.fleet().busy)


def test_the_submitter_and_the_orchestrator_can_be_killed(cluster, job, undisturbed):
    submitter = held(cluster, job, workers=1)
    (name,) = [each.job for each in cluster.workspace.log.open_rounds()]
    submitter.kill()
    (cluster.script / "hold-30").touch()
    first = cluster.start("orchestrator")
    release(cluster)
    until(lambda: cluster.starts(30))
    first.kill()
    (cluster.script / "hold-30").unlink()
    until(lambda: not cluster.fleet().busy)
    assert fidfleet.status(name, **cluster.settings).state == "running"
    cluster.start("orchestrator")
    assert until(lambda: fidfleet.status(name, **cluster.settings).result).fid == undisturbed()
    assert len(cluster.lines("batches")) == 4


def test_a_killed_reducer_is_replaced(cluster, real):
    request = dict(generator="scripted:load", n=40, reference=real, protocol="wide", shard_size=10)
    (worker,) = cluster.workers(1)
    name = fidfleet.submit(**request, **cluster.settings)
    cluster.start("orchestrator")
    until(lambda: any(lease.task.is_reduce for lease in cluster.fleet().leases))
    worker.family()[1].kill()
    assert fidfleet.wait(name, **cluster.settings).fid == pytest.approx(
        fidfleet.score(**request).fid, rel=1e-9
    )
    assert [(event.kind, event.task) for event in cluster.events(name)] == [("crashed", name)]


def test_redis_can_be_killed_and_come_back_empty(cluster, job, undisturbed):
    submitter = held(cluster, job, workers=1)
    cluster.redis.kill()
    until(lambda: "Waiting: Cannot use the broker" in submitter.said())
    cluster.redis.start()
    until(lambda: cluster.fleet().leases)  # the running shard takes its lease again
    release(cluster)
    assert fid(submitter) == undisturbed()
    assert len(cluster.starts(10)) == 1
    password = cluster.redis.url.split(":")[2].partition("@")[0]
    assert not any(password in process.said() for process in cluster.processes)


def test_s3_can_throttle_drop_connections_and_be_killed(tmp_path, redis_server, job, undisturbed):
    s3 = servers.S3(tmp_path / "s3")
    s3.start()
    relay, cluster = Relay(s3.port), Cluster(tmp_path / "own", redis_server, s3)
    cluster.environment["AWS_ENDPOINT_URL"] = relay.url
    try:
        submitter = held(cluster, job, workers=1)
        relay.mode = "throttling"
        release(cluster)
        until(lambda: "503" in cluster.processes[0].said())
        relay.mode = "dropping"
        until(lambda: "Cannot reach" in submitter.said())
        s3.kill()
        relay.mode = "up"
        s3.start()
        assert fid(submitter) == undisturbed()
        assert len(cluster.starts(10)) == 1  # the finished shard waited for the store
    finally:
        cluster.close()
        relay.close()
        s3.kill()


def test_a_full_disk_pauses_the_job_until_there_is_room(
    tmp_path, redis_server, s3_server, job, undisturbed
):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk]).returncode:
        pytest.skip("making a small disk needs root")
    cluster = Cluster(tmp_path / "own", redis_server, s3_server, store=str(disk / "store"))
    try:
        submitter = held(cluster, job, workers=1)
        with pytest.raises(OSError, match="No space"):
            (disk / "filler").write_bytes(bytes(5 << 20))
        release(cluster)
        until(lambda: "No space left" in submitter.said())
        (disk / "filler").unlink()
        assert fid(submitter) == undisturbed()
        assert len(cluster.starts(10)) == 1
        assert not list(disk.rglob(".unfinished*"))
    finally:
        cluster.close()
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_duplicate_and_foreign_messages_are_harmless(cluster, job, undisturbed):
    submitter = held(cluster, job, workers=2, first=0)
    until(lambda: len(cluster.fleet().busy) == 1)
    (lease,) = cluster.fleet().leases
    broker, app = cluster.workspace.broker, celery_app(cluster.redis.url)
    for worker in cluster.fleet().workers:
        for _ in range(3):
            send(app, broker, worker.name, lease.task, 60)
        inbox = inbox_queue(broker, worker.name)
        app.send_task(SHARD_TASK, [99], queue=inbox)
    until(lambda: any("format 99" in process.said() for process in cluster.processes))
    release(cluster, 0)
    assert fid(submitter) == undisturbed(n=10)
    until(lambda: not cluster.fleet().busy)
    assert len(cluster.lines("batches")) == 1
    app.close()


def test_cut_altered_and_deleted_partials_are_computed_again(cluster, job, undisturbed):
    (cluster.script / "hold-30").touch()
    cluster.workers(1)
    submitter = cluster.start(*job())
    until(lambda: cluster.starts(30) and not storing(cluster))
    store, (opened,) = cluster.workspace.store, cluster.workspace.log.open_rounds()
    planned = json.loads(store.get(keys.job(opened.job)))["record"]
    partial = Output("partial", planned["protocols"][0]["id"])
    spoilers = (lambda data: data[:-100], lambda data: data[:-1] + bytes([data[-1] ^ 1]), None)
    for shard, spoil in zip(planned["samples"]["shards"], spoilers, strict=False):
        data = store.get(key := keys.output(shard["id"], partial))
        store.delete(key)
        if spoil:
            store.create(key, spoil(data))
    (cluster.script / "hold-30").unlink()
    assert fid(submitter) == undisturbed()
    assert [len(cluster.starts(first)) for first in (0, 10, 20, 30)] == [2, 2, 2, 1]


def test_a_poisoned_shard_fails_its_own_job_only(cluster, job, undisturbed):
    (cluster.script / "die-10-0.5").touch()
    cluster.workers(1)
    poisoned, healthy = cluster.start(*job(shift=0.5)), cluster.start(*job())
    assert poisoned.wait() == 1
    assert f"images 10 to 19 of scripted:load failed {MAX_CRASHES} times" in poisoned.said()
    assert "SIGKILL" in poisoned.said()
    assert fid(healthy) == undisturbed()
    (cluster.script / "die-10-0.5").unlink()
    assert fid(cluster.start(*job(shift=0.5))) == undisturbed(shift=0.5)


def test_a_hung_shard_is_ended_by_the_time_limit(cluster, job, undisturbed):
    (cluster.script / "hold-10").touch()
    cluster.workers(1)
    submitter = cluster.start(*job("--time-limit", 15))
    until(lambda: len(cluster.starts(10)) == 2)
    release(cluster)
    result = submitter.result()
    assert result["metrics"]["fid"]["value"] == undisturbed()
    assert ["time limit" in event.message for event in cluster.events(result["job"])] == [True]


def test_unfit_workers_use_up_no_attempts_even_with_a_wrong_clock(
    cluster, real, job, undisturbed, tmp_path
):
    name = cluster.start(*job("--detach")).result()["job"]
    inception = fidfleet.submit(real, reference=real, protocol="torchvision", **cluster.settings)
    (wrong := tmp_path / "wrong.safetensors").write_bytes(b"other weights")
    skew = "import time\nreal = time.time\ntime.time = lambda: real() - 7200"
    paths = (
        write_files(tmp_path / "skew", {"sitecustomize.py": skew}),
        cluster.environment["PYTHONPATH"],
    )
    environment = {"STANDIN_SEGFAULTS": "1", "PYTHONPATH": os.pathsep.join(map(str, paths))}
    cluster.worker("--device", "cuda:99", "--heartbeat-file", tmp_path / "no-gpu")
    cluster.worker(
        "--weights", wrong, "--heartbeat-file", tmp_path / "cpu", environment=environment
    )
    cluster.start("orchestrator")
    until(lambda: len(cluster.fleet().workers) == 2 and cluster.events(name))
    until(lambda: any("tv_in1k" in event.message for event in cluster.events(inception)))
    assert ((tmp_path / "cpu").exists(), (tmp_path / "no-gpu").exists()) == (True, False)
    assert "is set aside. The device 'cuda:99'" in str(cluster.start("status", "--json").result())
    with pytest.raises(fidfleet.JobFailed, match="Every worker has refused"):
        fidfleet.wait(name, **cluster.settings)
    for events in map(cluster.events, (name, inception)):
        assert {event.kind for event in events} == {"refused"}
        assert len(events) <= 4  # and not hundreds, as if each pause had ended two hours ago
        assert all(abs(event.time - time.time()) < 3600 for event in events)
    cluster.workers(1)
    assert fidfleet.wait(name, **cluster.settings).fid == undisturbed()


def test_each_gpu_gets_a_process_that_sees_only_that_gpu(tmp_path):
    note = "echo $OMP_NUM_THREADS > $CUDA_VISIBLE_DEVICES"
    before = signal.getsignal(signal.SIGTERM)
    assert supervise(["sh", "-c", note], ["3", "GPU-ab"], cpus=8) == 0
    signal.signal(signal.SIGTERM, before)
    assert [(tmp_path / gpu).read_text() for gpu in ("3", "GPU-ab")] == ["4\n", "4\n"]
