"""fidfleet reference."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from fidfleet.cli import options as o
from fidfleet.cli.output import print_json, print_rows
from fidfleet_storage.errors import BadInput, Unreadable
from fidfleet_storage.records.sets import ImageSet

app = Typer(
    help="Name a reference once, so that later jobs do not read it again.", no_args_is_help=True
)

Name = Annotated[str, Argument(help="What --reference will call it.")]


@app.command()
def add(
    name: Name,
    images: Annotated[str, Argument(help="A folder, archive, array file or S3 URL.")],
    count: Annotated[int | None, o.option(o.SETS, "N", "Take a seeded draw.")] = None,
    seed: Annotated[int, o.option(o.SETS, "N", "The seed of that draw. Default: 0.")] = 0,
    prepare: o.Prepare = None,
    value_range: o.ValueRange = None,
    column: o.Column = None,
    layout: o.Layout = None,
    exclude: o.Exclude = None,
    mixed_sizes: o.MixedSizes = False,
    protocol: o.Protocol = None,
    weights: o.Weights = None,
    precision: o.Precision = None,
    device: o.Device = None,
    shard_size: o.ShardSize = None,
    batch_size: o.BatchSize = None,
    store: o.Store = None,
    broker: o.Broker = None,
    as_json: o.Json = False,
) -> None:
    """Copy images into the store under a name, and extract their features."""
    from fidfleet.admin.references import add_reference
    from fidfleet.config.specs import Request
    from fidfleet.config.validation import as_option, validating
    from fidfleet.plan.job import reference_files
    from fidfleet.run.scoring import open_stager
    from fidfleet_storage.formats.documents import from_json

    of_set = dict(
        count=count,
        seed=seed,
        prepare=prepare,
        value_range=value_range,
        column=column,
        layout=layout,
        exclude=exclude,
    )
    with validating(lambda field: as_option(field.removeprefix("reference_"))):
        fields = {f"reference_{field}": value for field, value in of_set.items()}
        wanted = reference_files(
            from_json(
                Request,
                fields | {"samples": images, "reference": images, "mixed_sizes": mixed_sizes},
            )
        )
    network = dict(protocol=protocol, weights=weights, precision=precision, device=device)
    place = dict(shard_size=shard_size, batch_size=batch_size, store=store, broker=broker)
    with open_stager(network | place) as stager:
        added = add_reference(name, wanted, protocol is not None, stager)
    _show([added], as_json)


@app.command("import")
def import_(
    name: Name,
    file: Annotated[str, Argument(help="An npz with mu and sigma, such as an ADM batch.")],
    protocol: Annotated[str | None, o.option(o.PROTOCOL, "NAME", "The one that made it.")] = None,
    weights: o.Weights = None,
    store: o.Store = None,
    as_json: o.Json = False,
) -> None:
    """Name statistics that another tool computed."""
    from fidfleet.admin.references import add_reference
    from fidfleet.plan.files import FileSet
    from fidfleet.run.scoring import open_stager
    from fidfleet_workers.sources.statistics import read_statistics_file

    if read_statistics_file(file) is None:
        raise BadInput(
            f"{file} is not an npz with mu and sigma (or ref_mu and ref_sigma, mean and cov, or m "
            "and s). For images: fidfleet reference add"
        )
    with open_stager(
        {"protocol": protocol, "weights": weights, "store": store}, check_broker=False
    ) as stager:
        added = add_reference(name, FileSet(file), protocol is not None, stager)
    _show([added], as_json)


@app.command()
def export(
    name: Name,
    out: Annotated[Path, Option(metavar="FILE.npz", help="Where to write mu and sigma.")],
    protocol: o.Protocol = None,
    weights: o.Weights = None,
    device: o.Device = None,
    store: o.Store = None,
    broker: o.Broker = None,
    as_json: o.Json = False,
) -> None:
    """Write a reference's statistics as an npz that pytorch-fid reads."""
    from fidfleet.admin.references import export_reference
    from fidfleet.run.scoring import open_stager

    settings = dict(protocol=protocol, weights=weights, device=device, store=store, broker=broker)
    with open_stager(settings) as stager:
        made_with = export_reference(name, out, stager)
    if as_json:
        print_json({"file": str(out), "protocol": made_with})
    else:
        print(f"Wrote {out}, with protocol {made_with.name}.")


@app.command("list")
def list_(store: o.Store = None, as_json: o.Json = False) -> None:
    """Show the named references."""
    from fidfleet.workspace import Workspace
    from fidfleet_storage.repositories.references import get_reference, reference_names

    opened = Workspace.connect({"store": store}).store
    sets, unreadable = [], []
    for name in reference_names(opened):
        try:
            sets.append(get_reference(opened, name))
        except Unreadable as error:
            unreadable.append(str(error))
    _show(sets, as_json)
    if unreadable:
        raise Unreadable(" ".join(unreadable))


@app.command()
def remove(name: Name, store: o.Store = None) -> None:
    """Forget a name. Scores that were made against it stay."""
    from fidfleet.workspace import Workspace
    from fidfleet_storage.formats import keys
    from fidfleet_storage.repositories.references import get_reference

    opened = Workspace.connect({"store": store}).store
    opened.delete(keys.reference(get_reference(opened, name).label))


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
    if as_json:
        print_json({"references": entries})
    else:
        rows = ([value or "-" for value in entry.values()] for entry in entries)
        print_rows([["NAME", "IMAGES", "PREPARATION", "STATISTICS", "ID"], *rows])
