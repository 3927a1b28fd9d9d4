"""The report's plots. They use no pyplot, and so leave a caller's figures and backend alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.linalg
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from fidfleet.metrics.builtin.fid import jackknife
from fidfleet.metrics.builtin.fid_inf import FID_INF, fid_by_count, fit
from fidfleet.metrics.feature_set import FeatureSet
from fidfleet.metrics.forecast import forecast
from fidfleet.metrics.frechet import Factored
from fidfleet.metrics.metric import MetricInputs
from fidfleet_storage.errors import BadInput
from fidfleet_workers.generators import streams

REAL, GENERATED, BEST = "#1f6fb4", "#e0701a", "#2c8a4b"
_POINTS = 1000


@dataclass(frozen=True, eq=False)
class _PlottedSet:
    """The real or the generated set, as the plots show it.

    Attributes:
        fitted: The Gaussian fitted to all its features.
        points: A seeded subsample of its features, or None for stored statistics.
    """

    name: str
    colour: str
    fitted: Factored
    points: np.ndarray | None


def draw_figures(
    inputs: MetricInputs, features: Sequence[int]
) -> tuple[dict[str, Figure], dict[str, str]]:
    """Return the figures by name, and the reason for each one that cannot be drawn.

    `features` holds the indices of the 2 to 8 features that the pair plot shows.
    """
    width = len(inputs.samples.factored.mean)
    in_range = all(0 <= feature < width for feature in features)
    if not (in_range and 2 <= len(set(features)) == len(features) <= 8):
        raise BadInput(f"--features takes 2 to 8 different numbers from 0 to {width - 1}.")
    real = _PlottedSet("real", REAL, inputs.reference.factored, _subsample(inputs.reference))
    fake = _PlottedSet("generated", GENERATED, inputs.samples.factored, _subsample(inputs.samples))
    figures, left_out = {"components": _components([real, fake])}, {}
    if real.points is None:
        left_out["pairs"] = "The reference is stored statistics, with no features of single images."
    else:
        figures["pairs"] = _pairs([real, fake], features)
    if FID_INF.takes(inputs.samples.count):
        figures["counts"] = _counts(inputs)
    else:
        limits = f"{FID_INF.min_images} to {FID_INF.max_images:,}"
        left_out["counts"] = f"This plot needs from {limits} samples."
    return figures, left_out


def despine(axes: Axes) -> Axes:
    """Hide the top and right borders of `axes`, and return it."""
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _subsample(features: FeatureSet) -> np.ndarray | None:
    if features.is_statistics:
        return None
    chosen = np.zeros(features.count, bool)
    chosen[streams.subsample(0, features.count, _POINTS)] = True
    return np.concatenate(list(features.blocks_where(chosen)))


def _pairs(sets: Sequence[_PlottedSet], features: Sequence[int]) -> Figure:
    """Plot each pair of features, with histograms on the diagonal."""
    figure = Figure((6.4, 5.6), layout="constrained")
    grid = figure.subplots(len(features), len(features), sharex="col")
    values = [each.points[:, features] for each in sets if each.points is not None]
    for (row, column), axes in np.ndenumerate(grid):
        if column > row:
            axes.remove()
            continue
        bins = np.histogram_bin_edges(np.concatenate(values)[:, column], 30)
        for each, points in zip(sets, values, strict=True):
            x, y = points[:, column], points[:, row]
            if row == column:
                axes.hist(x, bins, density=True, alpha=0.5, color=each.colour, label=each.name)
                axes.set_yticks([])
            else:
                axes.scatter(x, y, s=6, alpha=0.35, color=each.colour, linewidths=0)
        despine(axes).set_xlabel(f"feature {features[column]}" if row == len(features) - 1 else "")
        axes.set_ylabel(f"feature {features[row]}" if column == 0 else "")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="upper right", frameon=False)
    return figure


def _components(sets: Sequence[_PlottedSet]) -> Figure:
    """Plot the fitted Gaussians on the first two principal components of the real set."""
    real = sets[0].fitted
    largest = len(real.mean) - 2, len(real.mean) - 1
    variances, directions = scipy.linalg.eigh(real.factor @ real.factor.T, subset_by_index=largest)
    plane, shares = directions[:, ::-1], variances[::-1] / (real.variance or 1)
    angles = np.linspace(0, 2 * np.pi, 200)
    figure = Figure((6.4, 5.6), layout="constrained")
    axes = despine(figure.subplots())
    for each in sets:
        if each.points is not None:
            x, y = ((each.points - real.mean) @ plane).T
            axes.scatter(x, y, s=7, alpha=0.3, color=each.colour, linewidths=0)
        centre, factor = (each.fitted.mean - real.mean) @ plane, plane.T @ each.fitted.factor
        eigenvalues, rotation = np.linalg.eigh(factor @ factor.T)
        ellipse = rotation * np.sqrt(eigenvalues.clip(min=0)) @ [np.cos(angles), np.sin(angles)]
        axes.plot(*(centre[:, None] + ellipse), color=each.colour, label=each.name)
        axes.plot(*(centre[:, None] + 2 * ellipse), color=each.colour, linestyle="--")
        axes.plot(*centre, marker="+", markersize=10, color=each.colour)
    axes.set_xlabel(f"first component ({shares[0]:.0%} of the real variance)")
    axes.set_ylabel(f"second component ({shares[1]:.0%})")
    axes.legend(frameon=False)
    return figure


def _counts(inputs: MetricInputs) -> Figure:
    """Plot FID against sample count, with the job's forecast or else a fit to 1/count."""
    points, count = fid_by_count(inputs), inputs.samples.count
    figure = Figure((6.4, 4.2), layout="constrained")
    axes = despine(figure.subplots())
    slope, limit = fit(points)
    if inputs.forecast and inputs.forecast > count:
        _draw_forecast(axes, inputs, inputs.forecast)
        points = {n: fid for n, fid in points.items() if n >= count / 3}  # the rest are far higher
    elif 0 <= limit <= points[count]:  # with few samples, the fit can end above the score itself
        counts = np.linspace(min(points), count, 200)
        axes.plot(
            counts, limit + slope / counts, color=GENERATED, alpha=0.5, label="fit to 1/count"
        )
        axes.axhline(limit, color="grey", linestyle="--", label=f"its limit, {limit:.2f}")
    axes.plot(list(points), list(points.values()), "o", color=GENERATED, label="measured")
    axes.set(xlabel="samples", ylabel="FID")
    axes.legend(frameon=False)
    return figure


def _draw_forecast(axes: Axes, inputs: MetricInputs, target: int) -> None:
    counts = np.geomspace(inputs.samples.count, target, 16).round().astype(int)
    scores = [forecast(jackknife(inputs), int(count)).score for count in counts]
    lows, highs = np.transpose([each.interval or (0, 0) for each in scores])
    label = f"forecast, {scores[-1].value:.2f} at {target:,}"
    axes.plot(counts, [each.value for each in scores], "--", color=REAL, label=label)
    axes.fill_between(counts, lows, highs, color=REAL, alpha=0.2, linewidth=0, label="95% band")
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.minorticks_off()
