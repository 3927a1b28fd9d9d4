"""fidfleet compare and fidfleet report."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fidfleet.cli import options as o
from fidfleet.cli.output import print_output
from fidfleet.config.option_sets import FORECAST
from fidfleet.config.specs import ForecastSpec
from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.labels import JobLabel, pairs_text
from fidfleet_storage.records.result import MetricValue

if TYPE_CHECKING:
    from fidfleet.results.comparison import Side


def compare(
    jobs: Annotated[
        list[str],
        Argument(metavar="JOBS", help="Two jobs by name or id, or two groups with vs between."),
    ],
    run: o.Store,
    wanted: Annotated[ForecastSpec, FORECAST],
    metric: Annotated[str, Option(metavar="NAME", help="Any metric with an error bar.")] = "fid",
    as_json: o.Json = False,
) -> None:
    """Say whether one job's score is really better than another's.

    The jobs need the same protocol, reference and count, unless their forecasts are compared.
    With a group of training runs on each side, the interval covers retraining too.

    Examples:
      fidfleet compare run-7@step=900 baseline
      fidfleet compare 3f9a1c 7be204 --forecast 50000
      fidfleet compare new-1 new-2 new-3 vs old-1 old-2 old-3
    """
    from fidfleet.metrics.registry import format_of
    from fidfleet.results.comparison import compare_jobs
    from fidfleet.workspace import Workspace

    found = compare_jobs(Workspace.connect(run), *_groups(jobs), metric, wanted.forecast)
    name, spec = "FID" if found.metric == "fid" else found.metric, format_of(found.metric)
    difference = MetricValue(found.difference, found.stderr, found.interval)
    chance = "the spread between runs" if found.a.runs or found.b.runs else "sampling noise"
    tie = f"tie: the difference is within {chance}"
    how = "paired by noise" if found.paired else "unpaired"
    rows = [
        ("a", f"{name} {found.a.score:{spec}}, {found.a.label}"),
        *_about(found.a, found.b, spec),
        ("b", f"{name} {found.b.score:{spec}}, {found.b.label}"),
        *_about(found.b, found.a, spec),
        ("a - b", f"{difference:{spec}}, {how}{', with retraining' * found.covers_retraining}"),
        ("verdict", tie if found.verdict == "tie" else f"{found.verdict} is better"),
    ]
    print_output(as_json, found, rows, paragraphs=(f"Note: {note}" for note in found.notes))


def _groups(jobs: list[str]) -> tuple[list[str], list[str]]:
    if len(jobs) == 2:
        return jobs[:1], jobs[1:]
    if jobs.count("vs") != 1 or "vs" in (jobs[0], jobs[-1]):
        raise BadInput("Give two jobs, or two groups of them, as in: compare A1 A2 vs B1 B2")
    return jobs[: jobs.index("vs")], jobs[jobs.index("vs") + 1 :]


def _about(side: "Side", other: "Side", spec: str) -> Iterator[tuple[str, str]]:
    """The lines under one side of a comparison: its jobs, and the options that differ."""
    for run in side.runs:
        yield "", f"{run.score:{spec}}, job {run.job} {JobLabel(run.name, run.tags)}"
    if not side.runs:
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
