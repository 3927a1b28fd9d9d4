"""`fidfleet reference`: manages named reference sets."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fidfleet.cli import options as o
from fidfleet.cli.commands import command_group
from fidfleet.cli.output import print_output
from fidfleet.config.option_sets import MEASURE, RUN
from fidfleet.config.options import options_of
from fidfleet.config.specs import FileSpec, MeasureSpec, RunSpec
from fidfleet_storage.errors import BadInput, Unreadable
from fidfleet_storage.formats import keys
from fidfleet_storage.records.sets import ImageSet

Name = Annotated[str, Argument(help="What --reference will call it.")]
_FILES = options_of(FileSpec, "Images")

Features = Annotated[MeasureSpec, MEASURE.without("metrics")]


def add(
    name: Name,
    images: Annotated[str, Argument(help="A folder, archive, array file or S3 URL.")],
    files: Annotated[Mapping[str, Any], _FILES.without("source").unparsed()],
    measure: Features,
    run: Annotated[RunSpec, RUN.without("queue", "priority", "time_limit")],
    as_json: o.Json = False,
) -> None:
    """Copy images into the store, and extract their features.

    Example:
      fidfleet reference add celeba celeba.zip --prepare adm:64
    """
    from fidfleet.admin.references import add_reference
    from fidfleet.plan.stager import open_stager

    wanted = _FILES.parse({**files, "source": images})
    with open_stager(run) as stager:
        added = add_reference(name, wanted, measure, stager)
    _show([added], as_json)


def import_(
    name: Name,
    file: Annotated[str, Argument(help="An npz with mu and sigma, such as an ADM batch.")],
    measure: Features,
    run: o.Store,
    as_json: o.Json = False,
) -> None:
    """Name statistics that another tool computed.

    --protocol says which one made them.

    Example:
      fidfleet reference import cifar fid_stats_cifar10.npz --protocol tensorflow
    """
    from fidfleet.admin.references import add_reference
    from fidfleet.plan.stager import open_stager
    from fidfleet_workers.sources.statistics import read_statistics_file

    if read_statistics_file(file) is None:
        raise BadInput(
            f"{file} is not an npz with mu and sigma (or ref_mu and ref_sigma, mean and cov, or m "
            "and s). For images: fidfleet reference add"
        )
    with open_stager(run, check_broker=False) as stager:
        added = add_reference(name, FileSpec(source=file), measure, stager)
    _show([added], as_json)


def export(
    name: Name,
    out: Annotated[Path, Option(metavar="FILE.npz", help="Where to write mu and sigma.")],
    measure: Features,
    run: o.StoreBrokerAndDevice,
    as_json: o.Json = False,
) -> None:
    """Write a reference's statistics as an npz that pytorch-fid reads.

    Example:
      fidfleet reference export celeba --out celeba.npz --protocol pytorch-fid
    """
    from fidfleet.admin.references import export_reference
    from fidfleet.plan.stager import open_stager

    with open_stager(run) as stager:
        made_with = export_reference(name, out, measure, stager)
    done = f"Wrote {out}, with protocol {made_with.name}."
    print_output(as_json, {"file": str(out), "protocol": made_with}, line=done)


def list_(run: o.Store, as_json: o.Json = False) -> None:
    """Show the named references.

    Example:
      fidfleet reference list
    """
    from fidfleet.workspace import Workspace
    from fidfleet_storage.repositories.references import get_reference, reference_names

    store, sets, unreadable = Workspace.connect(run).store, [], []
    for name in reference_names(store):
        try:
            sets.append(get_reference(store, name))
        except Unreadable as error:
            unreadable.append(str(error))
    _show(sets, as_json)
    if unreadable:
        raise Unreadable(" ".join(unreadable))


def remove(name: Name, run: o.Store) -> None:
    """Remove a name. Scores that were made against it stay.

    Example:
      fidfleet reference remove celeba
    """
    from fidfleet.workspace import Workspace
    from fidfleet_storage.repositories.references import get_reference

    store = Workspace.connect(run).store
    store.delete(keys.reference(get_reference(store, name).label))


def _show(sets: Sequence[ImageSet], as_json: bool) -> None:
    entries = [
        {
            "name": each.label,
            "count": each.count,
            "preparation": str(each.preparation) if each.preparation else None,
            "statistics": each.statistics and each.statistics.protocol.name,
            "id": each.id,
        }
        for each in sets
    ]
    header = ["NAME", "IMAGES", "PREPARATION", "STATISTICS", "ID"]
    rows = ([value or "-" for value in entry.values()] for entry in entries)
    print_output(as_json, {"references": entries}, [header, *rows])


app = command_group(
    "Name a reference, so that it is read only once.", [add, import_, export, list_, remove]
)
