"""fidfleet compare and fidfleet report."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fidfleet.cli import options as o
from fidfleet.cli.output import print_output
from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.labels import JobLabel, pairs_text
from fidfleet_storage.records.result import MetricValue

if TYPE_CHECKING:
    from fidfleet.results.comparison import Side


def compare(
    job_a: Annotated[str, Argument(help="A finished job's name or id.")],
    job_b: Annotated[str, Argument(help="Another, with the same protocol, reference and count.")],
    run: o.Store,
    metric: Annotated[str, Option(metavar="NAME", help="Any metric with an error bar.")] = "fid",
    as_json: o.Json = False,
) -> None:
    """Say whether one job's score is really better than another's.

    Examples:
      fidfleet compare 3f9a1c 7be204
      fidfleet compare run-7@step=900 baseline
    """
    from fidfleet.metrics.registry import format_of
    from fidfleet.results.comparison import compare_jobs
    from fidfleet.workspace import Workspace

    found = compare_jobs(Workspace.connect(run), job_a, job_b, metric)
    name, spec = "FID" if metric == "fid" else metric, format_of(metric)
    difference = MetricValue(found.difference, found.stderr, found.interval)
    tie = "tie: the difference is within sampling noise"
    rows = [
        ("a", f"{name} {found.a.score:{spec}}, {found.a.label}"),
        *_about(found.a, found.b),
        ("b", f"{name} {found.b.score:{spec}}, {found.b.label}"),
        *_about(found.b, found.a),
        ("a - b", f"{difference:{spec}}, {'paired by noise' if found.paired else 'unpaired'}"),
        ("verdict", tie if found.verdict == "tie" else f"{found.verdict} is better"),
    ]
    print_output(as_json, found, rows, paragraphs=(f"Note: {note}" for note in found.notes))


def _about(side: "Side", other: "Side") -> Iterator[tuple[str, str]]:
    """The lines under one side of a comparison: which job it is, and the options that differ."""
    yield "", f"job {side.job} {JobLabel(side.name, side.tags)}"
    if options := dict.fromkeys(other.options, "(not set)") | side.options:
        yield "", pairs_text(dict(sorted(options.items())))


def report(
    job: o.Job,
    run: o.StoreAndDevice,
    out: Annotated[Path, Option(metavar="FILE", help="The page to write.")] = Path("report.html"),
    features: Annotated[str, Option(metavar="LIST", help="Feature indices to plot.")] = "2,4,5",
    as_json: o.Json = False,
) -> None:
    """Write one self-contained page that explains a score.

    Example:
      fidfleet report 3f9a1c --out report.html
    """
    from fidfleet.report.images import make_report_images
    from fidfleet.report.pages import render
    from fidfleet.results.finished import finished_job, outputs_required
    from fidfleet.workspace import Workspace
    from fidfleet_storage.backends.atomic import atomic_write

    try:
        chosen = [int(part) for part in features.split(",")]
    except ValueError:
        raise BadInput("--features takes numbers with commas between them, as in 2,4,5.") from None
    planned, result, inputs = finished_job(Workspace.connect(run).inputs, job, run.device)
    with atomic_write(out) as file, outputs_required(planned):
        images = make_report_images(planned, inputs, chosen)
        page = render("report.html", {"result": result, "images": images, "back": None})
        file.write_text(page, encoding="utf-8")
    written = {"job": planned.id, "file": str(out), "left_out": images.left_out}
    print_output(as_json, written, line=f"Wrote {out}")
