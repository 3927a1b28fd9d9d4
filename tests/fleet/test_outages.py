"""A worker that loses the store, and a Redis that is full or of the wrong kind, on real servers."""

import json
from contextlib import closing

import pytest

import fidfleet
import servers
from cluster import Cluster, fid, until
from fidfleet.monitor.prometheus import exposition
from fidfleet.monitor.snapshot import FleetObserver
from relay import Relay


def test_a_worker_that_loses_the_store_is_set_aside_and_named_until_it_is_well(
    cluster, s3_server, job, undisturbed, tmp_path
):
    def named():
        now = FleetObserver(cluster.workspace).snapshot()
        return [each for each in now.problems if f"{name} is set aside" in each], exposition(now)

    with closing(Relay(s3_server.port)) as relay:
        beat, through_relay = tmp_path / "beat", {"AWS_ENDPOINT_URL": relay.url}
        cluster.worker("--heartbeat-file", beat, environment=through_relay)
        name = until(lambda: cluster.fleet().workers)[0].name
        cluster.workers(1)
        cluster.start("orchestrator")
        for shift, (mode, cause) in enumerate(
            [("forbidden", "403"), ("silent", "does not answer")]
        ):
            relay.mode = mode
            result = cluster.start(*job(shift=shift)).result()
            assert result["metrics"]["fid"]["value"] == undisturbed(shift=shift)
            assert cluster.events(result["job"]) == []
            (problem,), metrics = until(lambda: (found := named())[0] and found)
            assert cause in problem
            assert f'set_aside{{cause="store",worker="{name}"}} 1' in metrics.decode()
            beat.unlink()
            relay.mode = "up"
            until(lambda: beat.exists() and not named()[0] and not cluster.fleet().busy)


def test_workers_wait_while_redis_is_full_and_doctor_says_why(
    tmp_path, s3_server, job, undisturbed, command
):
    server = servers.Redis(tmp_path / "redis")
    server.start()
    cluster = Cluster(tmp_path / "own", server, s3_server)
    try:
        (cluster.script / "hold-10").touch()
        (worker,) = cluster.workers(1)
        submitter = cluster.start(*job())
        until(lambda: cluster.starts(10) and cluster.fleet().workers[0].inbox)
        server.client.set("another tenant", bytes(4 << 20))
        server.client.config_set("maxmemory", 4 << 20)
        (cluster.script / "hold-10").unlink()
        until(lambda: "maxmemory" in submitter.said() and "maxmemory" in worker.said())
        options = [
            word for name, value in cluster.settings.items() for word in (f"--{name}", value)
        ]
        checks = json.loads(command("doctor", "--json", *options).stdout)["checks"]
        assert "maxmemory" in next(each["message"] for each in checks if not each["ok"])
        assert "maxmemory" in command("status", *options).stdout
        server.client.delete("another tenant")
        assert fid(submitter) == undisturbed()
        assert worker.poll() is None
    finally:
        cluster.close()
        server.kill()


def test_redis_in_cluster_mode_is_refused_at_once(tmp_path, real, command):
    server = servers.Redis(tmp_path / "redis", "cluster-enabled yes\n")
    server.start()
    try:
        for words in (["worker"], ["orchestrator"], ["doctor"]):
            done = command(*words, "--broker", server.url)
            assert (done.returncode > 0, "cluster mode" in done.stdout + done.stderr) == (
                True,
                True,
            )
        with pytest.raises(fidfleet.BadInput, match="cluster mode"):
            fidfleet.score(real, reference=real, broker=server.url)
    finally:
        server.kill()


def test_each_user_keeps_the_request_that_they_made(cluster, job, undisturbed, real, monkeypatch):
    def requests():
        log = cluster.workspace.log
        return [(s.owner, s.priority, s.queue) for s in map(log.submission, log.open_rounds())]

    def submit(**settings):
        request = dict(generator="scripted:load", n=40, options={"shift": 0.0}, reference=real)
        return fidfleet.submit(
            **request, shard_size=10, batch_size=10, **cluster.settings, **settings
        )

    first = cluster.start(*job("--priority", 10), environment={"LOGNAME": "first"})
    until(requests)
    monkeypatch.setenv("LOGNAME", "second")
    (name,) = {submit(), submit(), submit(priority=10), submit(queue="typo")}
    others = [("second", 0, "default"), ("second", 10, "default"), ("second", 0, "typo")]
    for left in (3, 2, 1):
        assert requests() == [("first", 10, "default"), *others[:left]]
        fidfleet.cancel(name, store=cluster.settings["store"])
    with pytest.raises(fidfleet.BadInput, match=r"submitted by first.* --all"):
        fidfleet.cancel(name, store=cluster.settings["store"])
    fidfleet.retry(name, store=cluster.settings["store"])
    assert requests() == [("first", 10, "default"), ("second", 0, "typo")]
    cluster.workers(1)
    assert fid(first) == undisturbed()
    until(lambda: not requests())
    assert len(cluster.lines("batches")) == 4
