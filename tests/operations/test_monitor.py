"""What an operator sees, on a real fleet."""

import json
import os
import re
import signal
import subprocess
import sys
import urllib.error
import urllib.parse
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml

import fidfleet
import servers
from cluster import COMMAND, Cluster, until
from fidfleet.config.option_sets import RUN
from fidfleet.monitor.prometheus import MAX_LABELS, exposition
from fidfleet.monitor.snapshot import FleetObserver, QueueRow, Snapshot
from fidfleet.results.finished import find_job
from fidfleet.workspace import Workspace
from fidfleet_storage.backends.local import LocalStore
from fidfleet_storage.records.job import Round
from fidfleet_storage.records.nightly import Pass
from fidfleet_storage.repositories.passes import record_pass
from fidfleet_workers.fleet.app import celery_app
from fidfleet_workers.fleet.broker import Broker
from fidfleet_workers.fleet.state import Lease, Task
from guides import ROOT
from relay import Relay

MONITORING = ROOT / "deploy" / "monitoring"


def get(url):
    """The status and text; nothing while the server is still starting."""
    try:
        with urllib.request.urlopen(url, timeout=20) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return None, ""


@pytest.fixture
def outside(tmp_path):
    """Starts other programs, and ends them."""
    started = []

    def start(*command, environment=None):
        with (tmp_path / f"outside-{len(started)}.log").open("w") as log:
            started.append(
                subprocess.Popen(
                    list(map(str, command)),
                    env=os.environ | (environment or {}),
                    stdout=log,
                    stderr=log,
                )
            )

    yield start
    for process in started:
        process.kill()
        process.wait()


def test_prometheus_flower_and_celery_inspect_see_a_running_fleet(cluster, real, program, outside):
    monitor, prometheus, flower = servers.free_ports(3)
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s"}
    config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{monitor}"]}]
    Path("prometheus.yml").write_text(json.dumps(config))
    outside(
        program("prometheus"),
        "--config.file=prometheus.yml",
        f"--web.listen-address=127.0.0.1:{prometheus}",
        "--storage.tsdb.path=tsdb",
    )
    celery = [sys.executable, "-m", "celery", "-A", "fidfleet"]
    outside(
        *celery,
        "flower",
        "--address=127.0.0.1",
        f"--port={flower}",
        environment=cluster.environment | {"FLOWER_UNAUTHENTICATED_API": "1"},
    )
    cluster.start("monitor", "--port", monitor)
    (cluster.script / "hold-10").touch()
    (worker,) = cluster.workers(1)
    record_pass(cluster.workspace.store, Pass("run", 1.0))
    job = fidfleet.submit(
        generator="scripted:load", n=90, shard_size=10, reference=real, **cluster.settings
    )
    cluster.start("orchestrator")
    until(lambda: cluster.starts(10))

    def query(expression):
        status, text = get(
            f"http://127.0.0.1:{prometheus}/api/v1/query?query={urllib.parse.quote(expression)}"
        )
        return (
            [float(each["value"][1]) for each in json.loads(text)["data"]["result"]]
            if status == 200
            else None
        )

    until(lambda: query('fidfleet_shards_pending{queue="default"}') == [8])  # Redis holds only one
    until(lambda: query("fidfleet_images_total") == [40])
    assert (query("fidfleet_workers"), query("fidfleet_shard_duration_seconds_count")) == ([1], [4])
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    assert all(query(expression) is not None for expression in queries)
    texts = [
        *queries,
        (MONITORING / "alerts.yml").read_text(),
        (ROOT / "deploy/kubernetes/autoscaling.yaml").read_text(),
    ]
    named = set(re.findall(r"fidfleet_\w+", " ".join(texts)))
    assert [name for name in named if not query(name)] == ["fidfleet_worker_set_aside"]

    status = cluster.start("status", "--json").result()
    (row,) = status["workers"]
    assert (status["problems"], row["job"], row["device"]) == ([], job, "cpu")
    assert row["memory"] > 0 < row["images_per_second"]
    assert status["jobs"][0]["seconds_left"] > 0
    assert (status["jobs"][0]["images_done"], status["nightly"][0]["last"]["watch"]) == (40, "run")
    inspected = subprocess.run(
        [*celery, "inspect", "active", "--timeout", "5"],
        env=os.environ | cluster.environment,
        capture_output=True,
        text=True,
    )
    assert f"{job}.1.{row['shard']}" in inspected.stdout, inspected.stderr
    until(lambda: row["name"] in get(f"http://127.0.0.1:{flower}/api/workers?refresh=1")[1])
    os.kill(cluster.starts(10)[0], signal.SIGKILL)
    until(lambda: query('fidfleet_retries_total{kind="crashed"}') == [1])
    assert "SIGKILL" in get(f"http://127.0.0.1:{monitor}/")[1]
    entries = [json.loads(line) for line in worker.said().splitlines()]
    assert any((entry.get("job"), entry.get("shard")) == (job, row["shard"]) for entry in entries)


def test_make_fleet_shows_a_dead_worker_and_dead_redis_and_ends_cleanly(real, page, tmp_path):
    (port,) = servers.free_ports(1)
    script = [
        sys.executable,
        ROOT / "deploy/local_fleet.py",
        "--port",
        str(port),
        "--allow-generator",
        "scripted",
    ]
    extra = {"SCRIPT": str(tmp_path), "FIDFLEET_LEASE_SECONDS": "5"}
    fleet = subprocess.Popen(script, env=os.environ | extra, stdout=subprocess.PIPE, text=True)
    try:
        pids = {line.split()[0]: int(line.split()[2]) for line in iter(fleet.stdout.readline, "\n")}
        os.environ.update(re.findall(r"export (\w+)='?([^'\n]*)", Path(".fleet/env").read_text()))
        (tmp_path / "hold-0").touch()
        fidfleet.submit(generator="scripted:load", n=20, reference=real)

        def shown():
            page.goto(f"http://127.0.0.1:{port}/")
            status = subprocess.run([*COMMAND, "status"], capture_output=True, text=True).stdout
            return " ".join(page.inner_text("body").split()), " ".join(status.split())

        until(
            lambda: (
                get(f"http://127.0.0.1:{port}/healthz")[0] == 200
                and (tmp_path / "batches").exists()
            )
        )
        until(lambda: all("Healthy." in text and "default 2 1 1 " in text for text in shown()))
        family = psutil.Process(fleet.pid).children(recursive=True)
        psutil.Process(int((tmp_path / "batches").read_text().split()[0])).parent().kill()
        until(
            lambda: all(
                "Its worker vanished" in text and "default 1 1 1 " in text for text in shown()
            )
        )
        os.kill(pids["redis"], signal.SIGKILL)
        until(
            lambda: all(
                "Cannot use the broker" in text and "default ? 1 1 " in text for text in shown()
            )
        )
        assert get(f"http://127.0.0.1:{port}/healthz")[0] == 503
        assert "fidfleet_broker_up 0.0" in get(f"http://127.0.0.1:{port}/metrics")[1]
        password = os.environ["FIDFLEET_BROKER"].split(":")[2].partition("@")[0]
        assert password not in "".join(
            [*shown(), *(log.read_text() for log in Path(".fleet").glob("*.log"))]
        )
    finally:
        fleet.send_signal(signal.SIGINT)
        assert fleet.wait() == 0
    until(lambda: not any(is_alive(process) for process in family), 20)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_a_vanished_worker_is_a_problem_until_a_dispatcher_has_logged_the_loss(cluster, real):
    job = fidfleet.submit(real, reference=real, **cluster.settings)
    (shard,) = find_job(cluster.workspace.store, job).work()
    lapsing = Broker(cluster.redis.url, cluster.workspace.store_id, lease_seconds=0)
    lapsing.renew(Lease(Task(Round(job, 1), shard), "node-7"))
    observer = FleetObserver(cluster.workspace)
    assert any("node-7 vanished" in problem for problem in observer.snapshot().problems)
    cluster.start("orchestrator")
    assert until(lambda: observer.snapshot().failures)[0].event.worker == "node-7"
    fidfleet.cancel(job, store=cluster.settings["store"])
    until(lambda: observer.snapshot().problems == [])


def test_the_monitor_starts_and_stays_up_while_s3_is_down(cluster, s3_server):
    (port,), relay = servers.free_ports(1), Relay(s3_server.port)
    relay.mode = "dropping"
    monitor = cluster.start("monitor", "--port", port, environment={"AWS_ENDPOINT_URL": relay.url})
    until(lambda: "Cannot reach s3://" in get(f"http://127.0.0.1:{port}/healthz")[1])
    metrics = get(f"http://127.0.0.1:{port}/metrics")[1]
    assert ("fidfleet_store_up 0.0" in metrics, "fidfleet_shards_pending" in metrics) == (
        True,
        False,
    )
    relay.mode = "up"
    until(lambda: get(f"http://127.0.0.1:{port}/healthz") == (200, "ok\n"))
    listening = [
        each.laddr.ip
        for each in psutil.Process(monitor.pid).net_connections()
        if each.status == "LISTEN"
    ]
    assert listening == ["127.0.0.1"]
    relay.close()


def test_finished_jobs_cost_the_monitor_nothing(real, monkeypatch):
    def looked_at():
        seen, walk = [], LocalStore._walk
        with monkeypatch.context() as patched:
            patched.setattr(
                LocalStore, "_walk", lambda self, prefix: seen.append(prefix) or walk(self, prefix)
            )
            assert FleetObserver(Workspace.connect(RUN.parse({}))).snapshot().store_up
        return seen

    before = looked_at()
    fidfleet.score(real, reference=real)
    assert looked_at() == before
    assert not any("jobs" in prefix or "shards" in prefix for prefix in before)


def test_labels_are_bounded_and_escaped():
    queues = [QueueRow(f'"}}\n{index}', 0, 1, index, 0) for index in range(500)]
    lines = exposition(Snapshot(0, queues=queues)).decode().splitlines()
    pending = [line for line in lines if line.startswith("fidfleet_shards_pending")]
    assert len(pending) == MAX_LABELS
    assert pending[0] == r'fidfleet_shards_pending{queue="\"}\n499"} 499.0'


def test_a_fleet_works_over_tls_and_checks_the_certificate(tmp_path, s3_server, real, program):
    subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1,DNS:localhost"]
    files = ["-keyout", tmp_path / "key.pem", "-out", tmp_path / "cert.pem"]
    subprocess.run(
        [program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files],
        check=True,
        capture_output=True,
    )
    (port,) = servers.free_ports(1)
    tls = f"tls-port {port}\ntls-auth-clients no\n"
    tls += "tls-cert-file ../cert.pem\ntls-key-file ../key.pem\n"
    redis = servers.Redis(tmp_path / "redis", tls)
    redis.start()
    untrusted = redis.url.replace("redis:", "rediss:").replace(f":{redis.port}/", f":{port}/")
    redis.url = f"{untrusted}?ssl_ca_certs={tmp_path / 'cert.pem'}"
    cluster = Cluster(tmp_path / "own", redis, s3_server)
    try:
        with pytest.raises(fidfleet.FidfleetError, match="CERTIFICATE_VERIFY_FAILED"):
            fidfleet.score(real, reference=real, broker=untrusted)
        with pytest.raises(Exception, match="CERTIFICATE_VERIFY_FAILED"):
            celery_app(untrusted).connection_for_write().connect()
        worker = cluster.worker(
            "--exit-when-idle", "--idle-seconds", 6, "--heartbeat-file", tmp_path / "beat"
        )
        assert fidfleet.score(real, reference=real, **cluster.settings).shards.computed == 1
        assert (worker.wait(), (tmp_path / "beat").exists()) == (0, True)
    finally:
        cluster.close()
        redis.kill()


def test_flower_and_celery_inspect_show_how_each_shard_really_ended(cluster, real, outside):
    (port,) = servers.free_ports(1)
    celery = [sys.executable, "-m", "celery", "-A", "fidfleet"]
    environment = cluster.environment | {"FLOWER_UNAUTHENTICATED_API": "1"}
    outside(*celery, "flower", "--address=127.0.0.1", f"--port={port}", environment=environment)
    (worker,) = cluster.workers(1)
    until(lambda: "fidfleet@" in get(f"http://127.0.0.1:{port}/api/workers?refresh=1")[1])

    def celery_says(*words):
        command = [*celery, *words, "--timeout", "5"]
        done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
        return done.stdout + done.stderr

    def ended(shift):
        """Run a job with one shard of samples. Gives the ids of the job and of that shard."""
        request = dict(generator="scripted:load", n=10, options={"shift": shift}, reference=real)
        job = fidfleet.submit(**request, **cluster.settings)
        with suppress(fidfleet.JobFailed):
            fidfleet.wait(job, **cluster.settings)
        return job, find_job(cluster.workspace.store, job).samples.shards[0].id

    def tasks(job, task):
        known = json.loads(get(f"http://127.0.0.1:{port}/api/tasks")[1]).values()
        return [each for each in known if each["uuid"].startswith(f"{job}.1.{task}")]

    def states(job, task):
        return [each["state"] for each in tasks(job, task)]

    assert "ok" in celery_says("control", "enable_events").lower()
    (cluster.script / "die-0-0.25").touch()
    good, bad_input, crashing = ended(0.5), ended("text"), ended(0.25)
    until(lambda: states(*good) == states(good[0], good[0]) == ["SUCCESS"])
    until(lambda: states(*bad_input) == ["FAILURE"])
    until(lambda: states(*crashing) == ["FAILURE"] * 4)
    (failed,) = tasks(*bad_input)
    assert "Generating samples 0 to 9" in failed["exception"]
    assert (failed["name"], bad_input[1] in failed["kwargs"]) == ("fidfleet.shard", True)
    listed = celery_says("inspect", "failed")
    assert [job in listed for job, _ in (good, bad_input, crashing)] == [False, True, True]
    assert ("Generating samples 0 to 9" in listed, "SIGKILL" in listed) == (True, True)
    assert all(json.loads(line)["message"] for line in worker.said().splitlines())
