"""fidfleet weights."""

from typer import Typer

from fidfleet.cli import options as o
from fidfleet.cli.output import print_json, print_rows

app = Typer(help="Prepare machines that have no internet.", no_args_is_help=True)


@app.command()
def fetch(
    protocol: o.Protocol = None,
    weights: o.Weights = None,
    store: o.Store = None,
    as_json: o.Json = False,
) -> None:
    """Put a protocol's weights into this machine's cache and the store, where workers look."""
    from fidfleet.plan.job import pin_protocols
    from fidfleet.run.scoring import open_stager
    from fidfleet_storage.formats import documents, keys

    with open_stager(
        {"protocol": protocol, "weights": weights, "store": store}, check_broker=False
    ) as stager:
        protocols = pin_protocols(stager)
        paths = filter(None, map(stager.weights.path, protocols))
        files = [stager.attach(str(path)) for path in paths]
        stager.stage()
        for file in files:  # so that gc keeps them
            documents.write(stager.workspace.store, keys.WEIGHTS + file.sha256, file)
    if as_json:
        print_json({"store": stager.workspace.store.url, "protocols": protocols})
        return
    print_rows(
        (each.name, each.weights_sha256, "" if each.standard_weights else "not the standard file")
        for each in protocols
    )
    print(f"Workers on {stager.workspace.store.url} need not download these.")
