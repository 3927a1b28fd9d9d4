"""fidfleet monitor, doctor and gc, and the fleet's status."""

import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

from typer import Exit, Option

from fidfleet.cli import options as o
from fidfleet.cli.output import print_json, print_paragraph, print_rows


def fleet_view(store: str | None, broker: str | None, as_json: bool) -> Callable[[], None]:
    """A function that shows the fleet as it is whenever it is called."""
    from fidfleet.config.settings import load_settings
    from fidfleet.monitor.snapshot import FleetObserver
    from fidfleet.monitor.tables import sections
    from fidfleet.workspace import Workspace

    observer = FleetObserver(Workspace(load_settings({"store": store, "broker": broker})))

    def show() -> None:
        now = observer.snapshot()
        if as_json:
            print_json(now)
            return
        for line in [f"Problem: {problem}" for problem in now.problems] or ["Healthy."]:
            print_paragraph(line)
        for title, rows in sections(now).items():
            print(f"\n{title}")
            print_rows([[rows]] if isinstance(rows, str) else rows)

    return show


def monitor(
    port: Annotated[int, Option(metavar="P")] = 9310,
    host: Annotated[str, Option(metavar="ADDRESS", help="It has no login.")] = "127.0.0.1",
    store: o.Store = None,
    broker: o.Broker = None,
) -> None:
    """Serve the fleet's status as a page, with /metrics and /healthz."""
    from fidfleet.config.settings import load_settings
    from fidfleet.monitor.server import Monitor, log
    from fidfleet.monitor.snapshot import FleetObserver
    from fidfleet.workspace import Workspace
    from fidfleet_workers.runtime.logs import log_as_json

    observer = FleetObserver(Workspace(load_settings({"store": store, "broker": broker})))
    log_as_json()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), Monitor(host, port, observer) as server:
        log.info("Serving http://%s:%d/", host, server.server_port)
        server.serve_forever()


def doctor(
    protocol: o.Protocol = None,
    weights: o.Weights = None,
    device: o.Device = None,
    store: o.Store = None,
    broker: o.Broker = None,
    as_json: o.Json = False,
) -> None:
    """Check the store, broker, workers, weights and device."""
    from fidfleet.admin.doctor import examine

    findings = examine(
        dict(protocol=protocol, weights=weights, device=device, store=store, broker=broker)
    )
    healthy = all(finding.ok for finding in findings)
    if as_json:
        print_json({"ok": healthy, "checks": findings})
    else:
        print_rows(("ok" if each.ok else "FAILED", each.check, each.message) for each in findings)
    raise Exit(0 if healthy else 1)


def gc(
    delete: Annotated[bool, Option("--delete", help="Without it, nothing is deleted.")] = False,
    older_than: Annotated[
        float, Option(metavar="DAYS", min=0, help="Keep all that newer jobs use.")
    ] = 30,
    store: o.Store = None,
    as_json: o.Json = False,
) -> None:
    """Show or delete the features and inputs of old jobs. Results stay."""
    from fidfleet.admin.garbage import collect
    from fidfleet.workspace import Workspace

    garbage = collect(
        Workspace.connect({"store": store}).retrying_store, older_than * 86_400, delete
    )
    sizes = {
        kind: {"objects": len(found), "bytes": sum(each.size for each in found)}
        for kind, found in garbage.by_kind.items()
    }
    total = sum(each["bytes"] for each in sizes.values())
    if as_json:
        print_json(
            {"deleted": delete, "bytes": total, "kinds": sizes, "unreadable": garbage.unreadable}
        )
        return
    print_rows(
        (kind, f"{n['objects']:,} objects", f"{n['bytes'] / 1e6:,.1f} MB")
        for kind, n in sizes.items()
        if n["objects"]
    )
    print(
        f"Freed {total / 1e6:,.1f} MB." if delete else f"--delete would free {total / 1e6:,.1f} MB."
    )
    for reason in garbage.unreadable:
        print_paragraph(f"Note: whatever this record might need is kept. {reason}")
