"""Presents a watch's scores as a table, CSV, an HTML page or TensorBoard events."""

from collections.abc import Sequence
from pathlib import Path

from fidfleet.nightly.series import Series, best_of, series_ids
from fidfleet.report.pages import as_base64, render
from fidfleet.report.tables import as_csv
from fidfleet_storage.backends.atomic import atomic_write
from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import BadInput, WorkerUnusable, unknown
from fidfleet_storage.records.nightly import Point
from fidfleet_storage.repositories.passes import last_passes

_BAND_WIDTH = 24


def find_series(store: Store, watch: str, series: str | None) -> Series:
    """Open the series whose id is `series`, or by default that of the watch's latest pass."""
    passes = last_passes(store)
    if watch not in passes:
        raise unknown("watch in this store", watch, passes or ["(none has run)"])
    if series is not None and series not in (known := series_ids(store, watch)):
        raise unknown(f"series of {watch}", series, known)
    latest, success = passes[watch]
    series = series or latest.series or (success.series if success else None)
    if series is None:
        raise BadInput(f"The watch {watch} has no series to show. {latest.error}")
    return Series(store, watch, series)


def display_rows(points: Sequence[Point], bands: bool) -> list[list[str]]:
    """Return a header and a row for each point. `bands` adds the intervals, drawn as text."""
    best, spans = best_of(points), [_span(point) for point in points]
    least = min((span[0] for span in spans if span), default=0)
    most = max((span[2] for span in spans if span), default=0)
    kinds = _has_forecasts(points)
    rows = [
        ["Step", "FID", "95% interval", *[""] * bands, *["Kind"] * kinds, "Checkpoint", "Remark"]
    ]
    for point, span in zip(points, spans, strict=True):
        figures = ["", "", ""]
        if span:
            low, at, high = (round(_BAND_WIDTH * (x - least) / (most - least or 1)) for x in span)
            band = " " * low + "-" * (at - low) + "*" + "-" * (high - at)
            figures = [f"{span[1]:.3f}", f"{span[0]:.3f} to {span[2]:.3f}", band]
        regression = f"regression of {point.worse_by:.3f}" if point.worse_by else ""
        remark = "best" if point is best else _problem(point) or regression
        remark = "leads, not yet measured" if point.postponed else remark
        step = "–" if point.step is None else str(point.step)
        rows.append(
            [step, *figures[: 2 + bands], *[_kind(point)] * kinds, point.checkpoint, remark]
        )
    return rows


def csv_table(points: Sequence[Point]) -> str:
    """Format the points as CSV, with numbers at full precision, and any forecasts apart."""
    header = ["step", "fid_low", "fid", "fid_high", "checkpoint", "job", "worse_by", "error"]
    header += ["samples", "forecast_low", "forecast", "forecast_high"] * _has_forecasts(points)
    rows, blank = [], (None, None, None)
    for p in points:
        measured, forecast = (_span(p) or blank, blank) if p.fid else (blank, _span(p) or blank)
        row = [p.step, *measured, p.checkpoint, p.job, p.worse_by, _problem(p)]
        row += [p.samples, *forecast]
        rows.append(row[: len(header)])
    return as_csv([header, *rows])


def page(watch: str, points: Sequence[Point]) -> str:
    """Render an HTML page that plots FID against step."""
    from matplotlib.figure import Figure  # slow to import

    from fidfleet.report.figures import BEST, GENERATED, REAL, despine

    figure, best, curve = Figure((8, 3.8), layout="constrained"), best_of(points), _curve(points)
    axes = despine(figure.subplots())
    if curve:
        steps, _, spans = zip(*curve, strict=True)
        lows, values, highs = zip(*spans, strict=True)
        axes.fill_between(steps, lows, highs, color=REAL, alpha=0.2, linewidth=0, label="95% band")
        axes.plot(steps, values, "-", color=REAL, linewidth=1)
        marks = (
            ("measured", "o", 5, REAL, REAL, [p for p in points if p.fid]),
            ("forecast", "o", 5, REAL, "white", [p for p in points if p.forecast]),
            ("best", "*", 12, BEST, BEST, [best]),
            ("regression", "v", 11, GENERATED, GENERATED, [p for p in points if p.worse_than]),
        )
        for label, shape, size, colour, face, chosen in marks:
            if spots := [(step, span[1]) for step, point, span in curve if point in chosen]:
                x, y = zip(*spots, strict=True)
                axes.plot(x, y, shape, markersize=size, color=colour, mfc=face, label=label)
        axes.legend(frameon=False)
    axes.set(xlabel="step" if _has_steps(points) else "checkpoint, in order", ylabel="FID")
    plot, rows = as_base64(figure), display_rows(points, bands=False)
    return render("history.html", {"name": watch, "best": best, "plot": plot, "rows": rows})


def write_tensorboard(folder: Path, points: Sequence[Point]) -> None:
    """Write the scores as TensorBoard events, replacing those of an earlier call."""
    try:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.summary.writer.record_writer import RecordWriter
    except ImportError:
        raise WorkerUnusable("--tensorboard needs TensorBoard: pip install tensorboard") from None
    path = folder / "events.out.tfevents.0.fidfleet"
    with atomic_write(path, parents=True) as temporary, temporary.open("wb") as file:
        writer = RecordWriter(file)
        writer.write(Event(file_version="brain.Event:2").SerializeToString())
        for step, point, span in _curve(points):
            kind = "fid" if point.fid else "fid-forecast"
            tags = zip((f"{kind}/low", f"{kind}/value", f"{kind}/high"), span, strict=True)
            summary = Summary(value=[Summary.Value(tag=tag, simple_value=x) for tag, x in tags])
            event = Event(wall_time=point.time, step=step, summary=summary)
            writer.write(event.SerializeToString())


def _problem(point: Point) -> str | None:
    return f"superseded: {point.superseded}" if point.superseded else point.error


def _kind(point: Point) -> str:
    how = "measured on" if point.fid else "forecast from"
    return f"{how} {point.samples:,}" if point.score and point.samples else ""


def _span(point: Point) -> tuple[float, float, float] | None:
    """Return a point's FID or forecast as (low, value, high), if it has one."""
    fid = point.score
    return (fid.interval[0], fid.value, fid.interval[1]) if fid and fid.interval else None


def _has_steps(points: Sequence[Point]) -> bool:
    return any(point.step is not None for point in points if point.score)


def _has_forecasts(points: Sequence[Point]) -> bool:
    return any(point.samples for point in points)


def _curve(points: Sequence[Point]) -> list[tuple[int, Point, tuple[float, float, float]]]:
    """Give each scored point its x position. If any has a step, those without one are omitted."""
    by_step = _has_steps(points)
    return [
        (point.step or 0 if by_step else place, point, span)
        for place, point in enumerate(points, start=1)
        if (span := _span(point)) and not (by_step and point.step is None)
    ]
