"""The commands that keep running: fidfleet worker, orchestrator and monitor."""

import signal
import socket
import sys
import threading
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from fidfleet.cli import options as o
from fidfleet.config.option_sets import MEASURE


def worker(
    settings: o.StoreBrokerAndDevice,
    queue: Annotated[
        list[str] | None, Option(metavar="NAME", help="A queue to serve. Repeat it for several.")
    ] = None,
    allow_generator: Annotated[
        list[str] | None, Option(metavar="MODULE", help="A module that jobs may use. Repeatable.")
    ] = None,
    allow_code: Annotated[
        bool, Option("--allow-code", help="Run any source that a job ships with --code.")
    ] = False,
    weights: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE", help="Weights to use if a job needs them.", exists=True, dir_okay=False
        ),
    ] = None,
    exit_when_idle: Annotated[
        bool, Option("--exit-when-idle", help="Exit once no job has been open for a while.")
    ] = False,
    idle_seconds: Annotated[
        float, Option(metavar="SECONDS", help="How long it must be idle.")
    ] = 60,
    heartbeat_file: Annotated[
        Path | None, Option(metavar="FILE", help="A liveness file, touched every second.")
    ] = None,
) -> None:
    """Compute shards for a fleet.

    Without --device, it starts one process for each GPU.

    Example:
      fidfleet worker --queue h100 --allow-generator mine
    """
    from fidfleet.metrics.registry import sample_outputs_of
    from fidfleet.run.reduce import reduce_round
    from fidfleet.workspace import Workspace
    from fidfleet_workers.fleet.gpus import supervise, visible_gpus
    from fidfleet_workers.fleet.process import run_worker
    from fidfleet_workers.fleet.tasks import MetricHooks, WorkerConfig
    from fidfleet_workers.generators.user_code import CodePolicy
    from fidfleet_workers.runtime.cpus import usable_cpus
    from fidfleet_workers.runtime.logs import log_as_json

    workspace = Workspace.connect(settings)
    workspace.check_broker()
    log_as_json()
    gpus = [] if settings.device else visible_gpus()
    if len(gpus) > 1:
        command = [sys.executable, "-m", "fidfleet", *sys.argv[1:], "--device", "cuda:0"]
        raise Exit(supervise(command, gpus, usable_cpus()))
    modules = tuple(name.partition(":")[0] for name in allow_generator or ())
    files = weights or ([Path(default)] if (default := MEASURE.parse({}).weights) else [])
    config = WorkerConfig(
        name=f"{socket.gethostname()}-{uuid.uuid4().hex[:6]}",
        inputs=replace(workspace.inputs, weights_files=tuple(files)),
        device=settings.device or ("cuda:0" if gpus else "cpu"),
        cuda_graphs=settings.cuda_graphs,
        queues=tuple(queue or [settings.queue]),
        policy=CodePolicy(modules, allow_code),
        heartbeat_file=heartbeat_file,
        idle_seconds=idle_seconds if exit_when_idle else None,
    )
    raise Exit(run_worker(config, workspace.broker, MetricHooks(reduce_round, sample_outputs_of)))


def orchestrator(run: o.StoreAndBroker) -> None:
    """Hand the shards of every open job to workers.

    It keeps no state, so you can restart it at any time, or run two.

    Example:
      fidfleet orchestrator --store s3://bucket/fidfleet
    """
    from fidfleet.dispatch.dispatcher import Dispatcher
    from fidfleet.workspace import Workspace
    from fidfleet_workers.runtime.logs import log_as_json

    workspace = Workspace.connect(run)
    workspace.check_broker()
    log_as_json()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        Dispatcher(workspace).run(threading.Event())


def monitor(
    run: o.StoreAndBroker,
    port: Annotated[int, Option(metavar="N", help="The port to listen on.")] = 9310,
    host: Annotated[str, Option(metavar="ADDRESS", help="The page has no login.")] = "127.0.0.1",
) -> None:
    """Serve the fleet's status page, /metrics and /healthz.

    Example:
      fidfleet monitor --port 9310
    """
    from fidfleet.monitor.server import Monitor, log
    from fidfleet.monitor.snapshot import FleetObserver
    from fidfleet.workspace import Workspace
    from fidfleet_workers.runtime.logs import log_as_json

    log_as_json()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), Monitor(host, port, FleetObserver(Workspace(run))) as server:
        log.info("Serving http://%s:%d/", host, server.server_port)
        server.serve_forever()
