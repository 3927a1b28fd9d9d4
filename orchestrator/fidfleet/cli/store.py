"""`fidfleet store`: shows what takes the space, and finds and repairs damaged records."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from fidfleet.cli import options as o
from fidfleet.cli.commands import command_group
from fidfleet.cli.output import plain, print_output
from fidfleet.config.specs import RunSpec
from fidfleet_storage.errors import BadInput

if TYPE_CHECKING:
    from fidfleet_storage.backends.store import Store
    from fidfleet_storage.repositories.repair import Fault

RECENT_DAYS = 30
OlderThan = Annotated[float, Option(metavar="DAYS", min=0, help="Keep what more recent jobs use.")]

_ADVICE = {
    "repairable": "Its content still matches its checksum. Run: fidfleet store repair",
    "edited": "It can be read, but may have been changed. Inspect it, and if it is right, run: "
    "fidfleet store repair KEY",
    "damaged": "Put it back from a backup, or run the command that stored it again. To go on "
    "without it: fidfleet store set-aside KEY",
    "unsupported": "A newer release may have written it, so upgrade. To go on without it: "
    "fidfleet store set-aside KEY",
}


def usage(run: o.Store, older_than: OlderThan = RECENT_DAYS, as_json: o.Json = False) -> None:
    """Show what takes the space, by kind and by what keeps it.

    `gc --delete` frees what nothing keeps, and with --compact the scatter matrices.

    Example:
      fidfleet store usage
    """
    from fidfleet.admin.usage import measure_usage

    found = measure_usage(_open(run), older_than * 86_400)
    rows: list[tuple[str, ...]] = [
        ("Kind", "Size"),
        *((kind, megabytes(size)) for kind, size in found.kinds.items()),
        ("total", megabytes(found.bytes)),
        (),
        ("Kept by", "Size", "By it alone"),
        *(
            (f"{each.kind} {each.name or ''}", megabytes(each.bytes), megabytes(each.alone))
            for each in found.kept_by
        ),
    ]
    print_output(as_json, found, rows, paragraphs=unreadable_notes(found.unreadable))


def check(
    run: o.Store,
    data: Annotated[
        bool, Option("--data", help="Also read all features and uploaded inputs, which is slow.")
    ] = False,
    as_json: o.Json = False,
) -> None:
    """List the records that cannot be read.

    It exits with 1 if there are any.

    Example:
      fidfleet store check --data
    """
    from fidfleet_storage.repositories.repair import find_faults

    faults = list(find_faults(_open(run), data))
    _show(faults, as_json)
    raise Exit(int(bool(faults)))


def repair(
    run: o.Store,
    keys: Annotated[
        list[str] | None,
        Argument(help="Records to accept as they now read. Default: all that are repairable."),
    ] = None,
) -> None:
    """Rewrite records with a correct checksum.

    Their old bytes are kept.

    Example:
      fidfleet store repair
    """
    from fidfleet_storage.repositories import repair as repairs

    opened = _open(run)
    faults = _faults_at(opened, keys) if keys else list(repairs.find_faults(opened, False))
    chosen = [fault for fault in faults if keys or fault.state == "repairable"]
    for fault in chosen:
        repairs.repair(opened, fault)
        print(plain(f"Repaired {fault.key}"))
    if not keys:
        _show([fault for fault in faults if fault not in chosen])
    raise Exit(int(len(chosen) < len(faults)))


def set_aside(
    run: o.Store,
    keys: Annotated[list[str], Argument(help="Objects that `store check` lists.")],
) -> None:
    """Continue as if these objects had never been stored.

    Their bytes are kept, under v1/set-aside/. A board's entry goes back to its previous event,
    and gc may free what only these objects needed.

    Example:
      fidfleet store set-aside v1/references/celeba.json
    """
    from fidfleet_storage.repositories import repair as repairs

    opened = _open(run)
    for fault in _faults_at(opened, keys):
        print(plain(f"Moved {fault.key} to {repairs.set_aside(opened, fault)}"))


def megabytes(size: int) -> str:
    """Write a number of bytes for people."""
    return f"{size / 1e6:,.1f} MB"


def unreadable_notes(errors: list[str]) -> list[str]:
    """Explain, for the error of each unreadable record, why space stays in use."""
    return [f"Note: whatever this record might need is kept. {error}" for error in errors]


def _open(run: RunSpec) -> "Store":
    from fidfleet.workspace import Workspace

    return Workspace(run).retrying_store


def _faults_at(store: "Store", keys: list[str]) -> "list[Fault]":
    from fidfleet_storage.repositories.repair import fault_of

    faults = {key: fault_of(store, key) for key in keys}
    for key, fault in faults.items():
        if fault is None:
            raise BadInput(f"{key} is not among what `fidfleet store check` lists. Check the key.")
    return list(filter(None, faults.values()))


def _show(faults: "list[Fault]", as_json: bool = False) -> None:
    rows = [[fault.state, fault.key] for fault in faults] or [["Nothing is damaged."]]
    advice = dict.fromkeys(f"{fault.state}: {_ADVICE[fault.state]}" for fault in faults)
    print_output(as_json, {"faults": faults}, rows, paragraphs=advice)


app = command_group(
    "See what takes the space, and find and repair damaged records.",
    [usage, check, repair, set_aside],
)
