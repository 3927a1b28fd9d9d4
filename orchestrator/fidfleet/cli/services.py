"""fidfleet worker and fidfleet orchestrator."""

import signal
import socket
import sys
import uuid
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from fidfleet.cli import options as o


def worker(
    store: o.Store = None,
    broker: o.Broker = None,
    device: Annotated[
        str | None, o.option(o.WHERE, "D", "One device. Default: a process for each GPU.")
    ] = None,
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
        bool, Option("--exit-when-idle", help="End once no job has been open for a while.")
    ] = False,
    idle_seconds: Annotated[float, Option(metavar="SECONDS", help="How long that is.")] = 60,
    heartbeat_file: Annotated[
        Path | None, Option(metavar="FILE", help="Touched while it is taking tasks, for probes.")
    ] = None,
) -> None:
    """Compute shards for a fleet."""
    from fidfleet.run.reduce import reduce_round
    from fidfleet.workspace import Workspace
    from fidfleet_workers.fleet.gpus import supervise, visible_gpus
    from fidfleet_workers.fleet.process import run_worker
    from fidfleet_workers.fleet.tasks import WorkerConfig
    from fidfleet_workers.generators.user_code import CodePolicy
    from fidfleet_workers.runtime.cpus import usable_cpus
    from fidfleet_workers.runtime.logs import log_as_json

    workspace = Workspace.connect({"store": store, "broker": broker, "device": device})
    workspace.check_broker()
    settings = workspace.settings
    log_as_json()
    gpus = [] if settings.device else visible_gpus()
    if len(gpus) > 1:
        command = [sys.executable, "-m", "fidfleet", *sys.argv[1:], "--device", "cuda:0"]
        raise Exit(supervise(command, gpus, usable_cpus()))
    own_weights = weights or ([Path(settings.weights)] if settings.weights else [])
    config = WorkerConfig(
        name=f"{socket.gethostname()}-{uuid.uuid4().hex[:6]}",
        store=workspace.store.url,
        cache=workspace.cache,
        device=settings.device or ("cuda:0" if gpus else "cpu"),
        cuda_graphs=settings.cuda_graphs,
        queues=tuple(queue or [settings.queue]),
        policy=CodePolicy(
            tuple(name.partition(":")[0] for name in allow_generator or ()), allow_code
        ),
        weights=tuple(own_weights),
        weights_mirror=settings.weights_mirror,
        heartbeat_file=heartbeat_file,
        idle_seconds=idle_seconds if exit_when_idle else None,
    )
    raise Exit(run_worker(config, workspace.broker, reduce_round))


def orchestrator(store: o.Store = None, broker: o.Broker = None) -> None:
    """Drive every open job. It keeps no state: restart it at will, or run two."""
    from fidfleet.dispatch.dispatcher import Dispatcher
    from fidfleet.workspace import Workspace
    from fidfleet_workers.runtime.logs import log_as_json

    workspace = Workspace.connect({"store": store, "broker": broker})
    workspace.check_broker()
    log_as_json()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), closing(Dispatcher(workspace)) as dispatcher:
        dispatcher.run_for_ever()
