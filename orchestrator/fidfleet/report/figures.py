"""The report's plots. They use no pyplot, and so leave a caller's figures and backend alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fidfleet.metrics.builtin.fid_inf import FID_INF, fid_by_count, fit
from fidfleet.metrics.feature_set import FeatureSet
from fidfleet.metrics.frechet import Factored
from fidfleet.metrics.metric import MetricInputs
from fidfleet_storage.errors import BadInput
from fidfleet_workers.generators import streams

REAL, GENERATED = "#1f6fb4", "#e0701a"
_POINTS = 1000


@dataclass(frozen=True, eq=False)
class _Cloud:
    name: str
    colour: str
    fitted: Factored
    points: np.ndarray | None  # a seeded draw of the features; None for stored statistics


def draw_figures(
    inputs: MetricInputs, features: Sequence[int]
) -> tuple[dict[str, Figure], dict[str, str]]:
    """The figures by name, and for each one that the stored data cannot give, the reason."""
    width = len(inputs.samples.factored.mean)
    if not 2 <= len(set(features)) == len(features) <= 8 or not all(
        0 <= f < width for f in features
    ):
        raise BadInput(f"--features takes 2 to 8 different numbers from 0 to {width - 1}.")
    real = _Cloud("real", REAL, inputs.reference.factored, _some_rows(inputs.reference))
    fake = _Cloud("generated", GENERATED, inputs.samples.factored, _some_rows(inputs.samples))
    figures, left_out = {"components": _components([real, fake])}, {}
    if real.points is None:
        left_out["pairs"] = "The reference is stored statistics, with no features of single images."
    else:
        figures["pairs"] = _pairs([real, fake], features)
    if FID_INF.takes(inputs.samples.count):
        figures["counts"] = _counts(fid_by_count(inputs))
    else:
        limits = f"{FID_INF.min_images} to {FID_INF.max_images:,}"
        left_out["counts"] = f"This plot needs from {limits} samples."
    return figures, left_out


def tidy(axes: Axes) -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _some_rows(features: FeatureSet) -> np.ndarray | None:
    if features.is_statistics:
        return None
    chosen = np.zeros(features.count, bool)
    chosen[streams.subsample(0, features.count, _POINTS)] = True
    return np.concatenate(list(features.blocks_where(chosen)))


def _pairs(clouds: Sequence[_Cloud], features: Sequence[int]) -> Figure:
    figure = Figure((6.4, 5.6), layout="constrained")
    grid = figure.subplots(len(features), len(features), sharex="col")
    values = [cloud.points[:, features] for cloud in clouds if cloud.points is not None]
    for (row, column), axes in np.ndenumerate(grid):
        if column > row:
            axes.remove()
            continue
        bins = np.histogram_bin_edges(np.concatenate(values)[:, column], 30)
        for cloud, x in zip(clouds, values, strict=True):
            if row == column:
                axes.hist(
                    x[:, column],
                    bins,
                    density=True,
                    alpha=0.5,
                    color=cloud.colour,
                    label=cloud.name,
                )
                axes.set_yticks([])
            else:
                axes.scatter(
                    x[:, column], x[:, row], s=6, alpha=0.35, color=cloud.colour, linewidths=0
                )
        tidy(axes).set_xlabel(f"feature {features[column]}" * (row == len(features) - 1))
        axes.set_ylabel(f"feature {features[row]}" * (column == 0))
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="upper right", frameon=False)
    return figure


def _components(clouds: Sequence[_Cloud]) -> Figure:
    real = clouds[0].fitted
    variances, directions = np.linalg.eigh(real.factor @ real.factor.T)
    plane, shares = directions[:, [-1, -2]], variances[[-1, -2]] / (variances.sum() or 1)
    angles = np.linspace(0, 2 * np.pi, 200)
    figure = Figure((6.4, 5.6), layout="constrained")
    axes = tidy(figure.subplots())
    for cloud in clouds:
        if cloud.points is not None:
            points = (cloud.points - real.mean) @ plane
            axes.scatter(
                points[:, 0], points[:, 1], s=7, alpha=0.3, color=cloud.colour, linewidths=0
            )
        centre, factor = (cloud.fitted.mean - real.mean) @ plane, plane.T @ cloud.fitted.factor
        spreads, turn = np.linalg.eigh(factor @ factor.T)
        ring = turn * np.sqrt(spreads.clip(min=0)) @ [np.cos(angles), np.sin(angles)]
        axes.plot(*(centre[:, None] + ring), color=cloud.colour, label=cloud.name)
        axes.plot(*(centre[:, None] + 2 * ring), color=cloud.colour, linestyle="--")
        axes.plot(*centre, marker="+", markersize=10, color=cloud.colour)
    axes.set_xlabel(f"first component ({shares[0]:.0%} of the real variance)")
    axes.set_ylabel(f"second component ({shares[1]:.0%})")
    axes.legend(frameon=False)
    return figure


def _counts(points: dict[int, float]) -> Figure:
    slope, limit = fit(points)
    figure = Figure((6.4, 4.2), layout="constrained")
    axes = tidy(figure.subplots())
    counts = np.linspace(min(points), max(points), 200)
    axes.plot(list(points), list(points.values()), "o", color=GENERATED, label="measured")
    axes.plot(counts, limit + slope / counts, color=GENERATED, alpha=0.5, label="fit to 1/count")
    axes.axhline(limit, color="grey", linestyle="--", label=f"its limit, {limit:.2f}")
    axes.set(xlabel="samples", ylabel="FID")
    axes.legend(frameon=False)
    return figure
