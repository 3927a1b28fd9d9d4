"""fidfleet doctor, gpu-check, gc and weights."""

from typing import Annotated

from typer import Exit, Option

from fidfleet.cli import options as o
from fidfleet.cli.commands import command_group
from fidfleet.cli.output import print_output
from fidfleet.cli.store import RECENT_DAYS, OlderThan, megabytes, unreadable_notes


def doctor(measure: o.Network, run: o.StoreBrokerAndDevice, as_json: o.Json = False) -> None:
    """Check the store, broker, workers, weights and device.

    Example:
      fidfleet doctor --store s3://bucket/fidfleet
    """
    from fidfleet.admin.doctor import run_checks

    findings = run_checks(run, measure)
    healthy = all(finding.ok for finding in findings)
    rows = (("ok" if each.ok else "FAILED", each.check, each.message) for each in findings)
    print_output(as_json, {"ok": healthy, "checks": findings}, rows)
    raise Exit(0 if healthy else 1)


def gpu_check(
    measure: o.Network,
    run: o.StoreAndDevice,
    count: Annotated[
        int | None,
        Option(metavar="N", min=2, max=50_000, help="Images for each timing. Default: up to 5000."),
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Compare a GPU's numbers with the CPU's, and time each precision.

    It takes under five minutes. If the protocol's weights cannot be had, it uses random ones.

    Examples:
      fidfleet gpu-check
      fidfleet gpu-check --device cuda:1 --protocol dinov2
    """
    from fidfleet.admin.gpu_check.check import check_device, device_to_check
    from fidfleet.admin.weights import weights_if_available
    from fidfleet.plan.stager import open_stager

    device = device_to_check(run.device)
    with open_stager(run, check_broker=False) as stager:
        is_available, weights = weights_if_available(measure, stager)
        report = check_device(device, measure.protocol[0], weights, not is_available, count)
    print_output(as_json, report, line=str(report))
    raise Exit(0 if report.ok else 1)


def gc(
    run: o.Store,
    delete: Annotated[bool, Option("--delete", help="Without it, nothing is changed.")] = False,
    older_than: OlderThan = RECENT_DAYS,
    compact: Annotated[
        bool, Option("--compact", help="Also shrink the features that stay, losing nothing.")
    ] = False,
    include_live: Annotated[
        bool,
        Option("--include-live", help="Also take old features that cannot be computed again."),
    ] = False,
    as_json: o.Json = False,
) -> None:
    """Show or delete the features and inputs of old jobs.

    Results are always kept.

    Examples:
      fidfleet gc --older-than 7 --delete
      fidfleet gc --compact --delete
    """
    from fidfleet.admin.garbage import GcOptions, collect
    from fidfleet.workspace import Workspace

    options = GcOptions(older_than * 86_400, compact, include_live)
    garbage = collect(Workspace.connect(run).retrying_store, options, delete)
    sizes = {
        kind: {"objects": len(found), "bytes": sum(found.values())}
        for kind, found in garbage.by_kind.items()
    }
    total, unreadable = sum(each["bytes"] for each in sizes.values()), garbage.needs.errors
    summary = {"deleted": delete, "bytes": total, "kinds": sizes, "unreadable": unreadable}
    summary |= {"held": dict(garbage.held), "live_bytes": garbage.live_bytes}
    rows = (
        (kind, f"{n['objects']:,} objects", megabytes(n["bytes"]))
        for kind, n in sizes.items()
        if n["objects"]
    )
    freed = f"{'Freed' if delete else '--delete would free'} {megabytes(total)}."
    notes = unreadable_notes(unreadable) + [
        f"Note: {megabytes(size)} stay for a command that is running or was killed. Its hold ends "
        f"with it, or within seven days. If it is gone, you may delete {key} from the store."
        for key, size in garbage.held.most_common(5)
    ]
    if garbage.live_bytes:
        notes.append(
            f"Note: {megabytes(garbage.live_bytes)} stay for old jobs that scored images from "
            "memory, which cannot be computed again. To free them too, add --include-live."
        )
    print_output(as_json, summary, rows, freed, notes)


def fetch(measure: o.Network, run: o.Store, as_json: o.Json = False) -> None:
    """Put a protocol's weights into the cache and the store.

    Workers look in the store before they try to download weights.

    Example:
      fidfleet weights fetch --protocol tensorflow,dinov2 --store s3://bucket/fidfleet
    """
    from fidfleet.admin.weights import fetch_weights
    from fidfleet.plan.stager import open_stager

    with open_stager(run, check_broker=False) as stager:
        protocols = fetch_weights(measure, stager)
    rows = (
        (each.name, each.weights_sha256, "" if each.standard_weights else "not the standard file")
        for each in protocols
    )
    done = f"Workers on {stager.store.url} need not download these."
    print_output(as_json, {"store": stager.store.url, "protocols": protocols}, rows, done)


weights_app = command_group("Prepare machines that have no internet.", [fetch])
