"""Presents a sweep as a table, a summary or CSV."""

from collections.abc import Iterator
from math import inf

from fidfleet.report.tables import as_csv
from fidfleet.sweeps.result import Cell, Sweep
from fidfleet.sweeps.settings import Settings
from fidfleet_storage.errors import redact
from fidfleet_storage.records.labels import value_text


def settings_of(sweep: Sweep) -> Settings:
    """Return the settings that a finished sweep varied."""
    return Settings.of([cell.checkpoint for cell in sweep.cells], sweep.grid)


def ranked(sweep: Sweep) -> list[Cell]:
    """Sort the cells: the winner, the others by their score at the full count, and failed ones."""

    return sorted(
        sweep.cells, key=lambda c: (c.outcome != "best", c.score.value if c.score else inf)
    )


def display_rows(sweep: Sweep) -> list[list[str]]:
    """Return a header, and a row for each cell from the best to the worst."""
    settings, full = settings_of(sweep), sweep.rounds[-1]
    header = [f"FID at {full:,}", "95% interval", "Kind", "Samples", "Job", "Outcome"]
    rows = [[*(each.name for each in settings.varied), *header]]
    for cell in ranked(sweep):
        figures = ["", "", ""]
        if (score := cell.score) and score.interval:
            kind = "measured" if cell.samples == full else "forecast"
            figures = [f"{score.value:.3f}", "{:.3f} to {:.3f}".format(*score.interval), kind]
        rest = f"{cell.samples:,}", (cell.job or "")[:8], cell.outcome
        rows.append([*settings.texts(cell.checkpoint, cell.options), *figures, *rest])
    return rows


def summary_rows(sweep: Sweep) -> Iterator[tuple[str, str]]:
    """Yield labelled lines on the winner, the samples saved, and what all cells share."""
    best, again = sweep.best, sweep.confirmation
    yield "best", settings_of(sweep).title(best.checkpoint, best.options)
    yield "FID", f"{best.metrics['fid']} on {best.samples:,} samples, job {best.job}"
    if again:
        outcome = again.message or f"{again.metrics['fid']}, job {again.job}"
        yield "next seed", outcome
    share = sweep.samples_saved / (sweep.samples + sweep.samples_saved)
    saved = f"{sweep.samples_saved:,} ({share:.0%}) fewer than scoring every cell in full"
    yield "samples", f"{sweep.samples:,}, which is {saved}" if share else f"{sweep.samples:,}"
    yield "tolerance", f"{sweep.tolerance:.3f}"
    yield from sweep.about.items()


def messages(sweep: Sweep) -> Iterator[str]:
    """Yield each distinct message of the cells, with the cells that it is about."""
    settings, titles = settings_of(sweep), dict[str, list[str]]()
    for cell in sweep.cells:
        if cell.message:
            titles.setdefault(cell.message, []).append(
                settings.title(cell.checkpoint, cell.options)
            )
    for message, (first, *more) in titles.items():
        yield f"{first}{f' and {len(more):,} more' if more else ''}: {message}"


def csv_table(sweep: Sweep) -> str:
    """Format the cells as CSV, in the order of the grid."""
    rows: list[dict[str, object]] = []
    for cell in sweep.cells:
        row: dict[str, object] = {"checkpoint": cell.checkpoint}
        for name, value in cell.options.items():
            is_number = type(value) in (int, float)
            row[f"options.{name}"] = value if is_number else redact(value_text(value))
        row |= dict(outcome=cell.outcome, samples=cell.samples, job=cell.job, message=cell.message)
        row |= cell.score.flat_dict("score") if cell.score else {}
        for name, score in cell.metrics.items():
            row |= score.flat_dict(name)
        rows.append(row)
    header = list(dict.fromkeys(name for row in rows for name in row))
    return as_csv([header, *([row.get(name) for name in header] for row in rows)])
