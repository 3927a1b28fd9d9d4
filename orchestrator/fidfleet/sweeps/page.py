"""Draws a sweep's page: the score against each setting, a heat map, and where cells stopped."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from matplotlib.axis import Axis, XAxis
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from fidfleet.report.figures import BEST, GENERATED, REAL, despine
from fidfleet.report.pages import as_base64, render
from fidfleet.sweeps import tables
from fidfleet.sweeps.result import Cell, Sweep
from fidfleet.sweeps.settings import Setting

_MAX_TICKS, _MAX_LABEL = 20, 24
_MAX_ANNOTATED = 14  # a heat map with more columns or rows has no room for numbers


def page(sweep: Sweep) -> str:
    """Render a sweep as one self-contained HTML page."""
    varied, full = tables.settings_of(sweep).varied, sweep.rounds[-1]
    cells = [cell for cell in tables.ranked(sweep) if cell.outcome != "failed"]
    rest = " Each has the best of the other settings."
    plots = [
        (
            f"FID against {each.name}",
            "Bars are 95% intervals." + rest * (len(varied) > 1),
            _profile(cells, each, full),
        )
        for each in varied
    ]
    if len(cells) > 1:
        caption = "The number of cells whose last score was on so many samples."
        plots.append(("Where the cells stopped", caption, _stops(cells, sweep.rounds)))
    wide = []
    if len(varied) > 1:
        across, down = sorted(varied, key=lambda each: -len(each.values))[:2]
        caption = (
            f"Each cell has its FID at {full:,} samples, and below that the samples that it got. "
            "≈ marks a forecast, and a blank cell failed."
        )
        heat_map = _heat_map(cells, across, down, full)
        wide = [(f"{across.name} and {down.name}", caption + rest * (len(varied) > 2), heat_map)]
    values = {
        "summary": dict(tables.summary_rows(sweep)),
        "sweep": sweep,
        "messages": list(tables.messages(sweep)),
        "rows": tables.display_rows(sweep),
        "wide": [(heading, caption, as_base64(figure)) for heading, caption, figure in wide],
        "plots": [(heading, caption, as_base64(figure)) for heading, caption, figure in plots],
    }
    return render("sweep.html", values)


def _best_at(cells: Sequence[Cell], *settings: Setting) -> dict[tuple[int, ...], Cell]:
    """Find the first of the ranked `cells` at each position along the axes of some settings."""
    orders, best = [_order(each) for each in settings], dict[tuple[int, ...], Cell]()
    for cell in cells:
        places = (each.place(cell.checkpoint, cell.options) for each in settings)
        best.setdefault(tuple(map(list.index, orders, places)), cell)
    return best


def _order(setting: Setting) -> list[int]:
    """Return the indices of a setting's values, from the lowest if they are numbers."""
    return list(np.argsort(setting.numbers or range(len(setting.values))))


def _label(axis: Axis, setting: Setting) -> None:
    """Space a setting's values evenly along an axis. A $ in users' text starts no formula."""
    texts = [setting.texts[index] for index in _order(setting)]
    texts = [text if len(text) <= _MAX_LABEL else f"…{text[1 - _MAX_LABEL :]}" for text in texts]
    shown = range(0, len(texts), -(-len(texts) // _MAX_TICKS))
    axis.set_ticks(shown, [texts[place] for place in shown], parse_math=False)
    axis.set_label_text(setting.name, parse_math=False)
    if isinstance(axis, XAxis) and sum(len(texts[place]) + 2 for place in shown) > 60:
        axis.set_tick_params(labelrotation=90)


def _profile(cells: Sequence[Cell], setting: Setting, full: int) -> Figure:
    figure = Figure((6.4, 4.2), layout="constrained")
    axes = despine(figure.subplots())
    points = sorted((place, cell) for (place,), cell in _best_at(cells, setting).items())
    scores = {place: cell.score for place, cell in points if cell.score}
    if setting.numbers:
        axes.plot(list(scores), [each.value for each in scores.values()], color="#c8cdd4")
    kinds = (
        ("forecast", GENERATED, "white", "o", [at for at, c in points if c.samples < full]),
        ("measured", REAL, REAL, "o", [at for at, c in points if c.samples == full]),
        ("best", BEST, BEST, "*", [at for at, c in points if c.outcome == "best"]),
    )
    for label, colour, face, shape, places in kinds:
        if places:
            values = [scores[place].value for place in places]
            lows, highs = np.transpose([scores[place].interval or (0, 0) for place in places])
            axes.vlines(places, lows, highs, color=colour)
            size = 14 if label == "best" else 6
            axes.plot(places, values, shape, color=colour, mfc=face, ms=size, label=label)
    _label(axes.xaxis, setting)
    axes.set_ylabel(f"FID at {full:,} samples")
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    return figure


def _heat_map(cells: Sequence[Cell], across: Setting, down: Setting, full: int) -> Figure:
    best = _best_at(cells, down, across)
    values = np.full((len(down.values), len(across.values)), np.nan)
    for place, cell in best.items():
        values[place] = cell.score.value if cell.score else np.nan
    figure = Figure((10, min(1.8 + 0.55 * len(values), 9)), layout="constrained")
    axes = figure.subplots()
    norm = PowerNorm(0.5, np.nanmin(values), np.nanmax(values))  # more colours near the best
    image = axes.imshow(values, "YlGnBu", norm, aspect="auto", origin="lower")
    for (row, column), cell in best.items():
        if max(values.shape) <= _MAX_ANNOTATED:
            value = values[row, column]
            text = f"{'≈' * (cell.samples < full)}{value:.2f}\n{cell.samples:,}"
            colour = "white" if norm(value) > 0.55 else "black"
            axes.text(column, row, text, ha="center", va="center", fontsize=9, color=colour)
        if cell.outcome == "best":
            corner = column - 0.5, row - 0.5
            axes.add_patch(Rectangle(corner, 1, 1, fill=False, color=BEST, lw=3, clip_on=False))
    _label(axes.xaxis, across)
    _label(axes.yaxis, down)
    figure.colorbar(image, label="FID")
    return figure


def _stops(cells: Sequence[Cell], rounds: Sequence[int]) -> Figure:
    figure = Figure((6.4, 4.2), layout="constrained")
    axes, stopped = despine(figure.subplots()), Counter(cell.samples for cell in cells)
    colours = [GENERATED] * (len(rounds) - 1) + [REAL]
    bars = axes.bar([f"{n:,}" for n in rounds], [stopped[n] for n in rounds], color=colours)
    axes.bar_label(bars)
    axes.set(xlabel="samples", ylabel="cells", yticks=[])
    return figure
