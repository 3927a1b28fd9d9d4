"""fidfleet compare and fidfleet report."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fidfleet.cli import options as o
from fidfleet.cli.output import print_json, print_paragraph, print_rows
from fidfleet_storage.errors import BadInput


def compare(
    job_a: Annotated[str, Argument(help="A finished job.")],
    job_b: Annotated[str, Argument(help="Another, with the same protocol, reference and count.")],
    store: o.Store = None,
    as_json: o.Json = False,
) -> None:
    """Say whether one job's FID is really better than another's."""
    from fidfleet import api

    found = api.compare(job_a, job_b, store=store)
    if as_json:
        print_json(found)
        return
    (low, high), how = found.interval, "paired by noise" if found.paired else "unpaired"
    tie = "tie: the difference is within sampling noise"
    print_rows(
        [
            ("a", f"FID {found.a.fid}, {found.a.label}"),
            ("b", f"FID {found.b.fid}, {found.b.label}"),
            ("a - b", f"{found.difference:.3f} (95% interval {low:.3f} to {high:.3f}), {how}"),
            ("verdict", tie if found.verdict == "tie" else f"{found.verdict} is better"),
        ]
    )
    for note in found.notes:
        print_paragraph(f"Note: {note}")


def report(
    job: o.Job,
    out: Annotated[Path, Option(metavar="FILE", help="The page to write.")] = Path("report.html"),
    features: Annotated[str, Option(metavar="LIST", help="For the pair plot.")] = "2,4,5",
    device: o.Device = None,
    store: o.Store = None,
    as_json: o.Json = False,
) -> None:
    """Write one self-contained page that shows what is behind a score."""
    from fidfleet.report.images import make_report_images
    from fidfleet.report.pages import render
    from fidfleet.results.finished import finished_job, outputs_required
    from fidfleet.run.saving import replacing
    from fidfleet.run.scoring import open_stager

    try:
        chosen = [int(part) for part in features.split(",")]
    except ValueError:
        raise BadInput("--features takes numbers with commas between them, as in 2,4,5.") from None
    with (
        open_stager({"store": store, "device": device}, check_broker=False) as stager,
        replacing(out) as draft,
    ):
        planned, result, evidence = finished_job(
            stager.weights, job, stager.workspace.settings.device
        )
        with outputs_required(planned.id):
            exhibits = make_report_images(planned, evidence, chosen)
        page = render("report.html", {"result": result, "exhibits": exhibits, "back": None})
        draft.write_text(page, encoding="utf-8")
    if as_json:
        print_json({"job": planned.id, "file": str(out), "left_out": exhibits.left_out})
    else:
        print(f"Wrote {out}")
