"""Finds the cell with the lowest FID at the full count, by dropping the others in rounds.

This is successive elimination. In each round, the remaining cells get more samples and a forecast.
A cell is dropped once another is shown to be better, or worse by no more than the tolerance. Each
bound is wide enough to hold for all rivals in all rounds at once (Bonferroni).

A cell that was dropped for a slightly worse one may really be the better by some amount. Its rival
inherits that `slack`, so that a chain of such steps cannot add up to more than the tolerance.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Literal

import numpy as np

RISK = 0.05
"""The chance that the winner is worse than the best cell by more than the tolerance."""

Outcome = Literal["best", "worse", "within tolerance", "over budget", "failed"]


@dataclass(frozen=True, eq=False)
class Estimate:
    """A cell's FID at the full count: a forecast with its `influence.residuals`, or measured."""

    value: float
    residuals: np.ndarray | None = None


Measure = Callable[[Sequence[int], int], Mapping[int, Estimate]]
"""Scores some cells at a sample count. Those that fail are left out of what it returns."""


def round_counts(first: int, full: int, step: int = 1) -> list[int]:
    """Return each round's sample count. It doubles, in multiples of `step`, up to `full`."""
    counts = [first]
    while counts[-1] < full:
        counts.append(-(-2 * counts[-1] // step) * step)
    return [*counts[:-1], full]


@dataclass
class Race:
    """The rules of one race, and the samples that it has used.

    Attributes:
        size: The number of cells, which are known by their indices.
        counts: From `round_counts`.
        tolerance: Given a FID, returns the difference from it that does not matter.
        budget: The most samples over all cells. It must cover the first round and one winner.
        incumbent: A cell that has all its samples already, and so wins any tie.
        postponed: A cell that gets no further samples once it is the only one left.
        estimates: By cell and then by count, all that has been measured.
    """

    size: int
    counts: Sequence[int]
    measure: Measure
    tolerance: Callable[[float], float]
    budget: int | None = None
    incumbent: int | None = None
    postponed: int | None = None
    estimates: dict[int, dict[int, Estimate]] = field(default_factory=dict)

    @property
    def reached(self) -> dict[int, int]:
        """By cell, the most samples that it has been scored on."""
        return {cell: max(by_count) for cell, by_count in self.estimates.items()}

    def run(self) -> dict[int, Outcome]:
        """Return the outcome of each cell. Unless all have failed, exactly one is the best."""
        failed: dict[int, Outcome] = {}
        while cells := [cell for cell in range(self.size) if cell not in failed]:
            outcomes = self._attempt(cells)
            if "best" in outcomes.values():
                return failed | outcomes
            failed |= outcomes  # start again, since a failed cell may have put out the next best
        return failed

    def beside(self, cell: int, winner: int) -> tuple[float, float] | None:
        """Forecast a dropped cell's FID as the winner's plus their difference, with its error.

        That cancels the noise which the two share. None if they have no forecast at one count.
        """
        own, best, full = self.estimates.get(cell, {}), self.estimates[winner], self.counts[-1]
        if (count := max(own.keys() & best.keys(), default=full)) == full:
            return None
        first, second = own[count], best[count]
        assert first.residuals is not None and second.residuals is not None
        error = np.linalg.norm(first.residuals - second.residuals) * np.sqrt(1 - count / full)
        return max(best[full].value + first.value - second.value, 0.0), float(error)

    def _attempt(self, cells: list[int]) -> dict[int, Outcome]:
        """Run all the rounds. If cells fail, stop, and return just those."""
        full, outcomes, slack = self.counts[-1], dict[int, Outcome](), dict.fromkeys(cells, 0.0)
        for count in self.counts:
            affordable = self._affordable(cells, count)
            outcomes |= dict.fromkeys(cells[len(affordable) :], "over budget")
            cells, count = affordable, count if len(affordable) > 1 else full
            estimates = self.measure(sorted(cells), count)
            for cell, estimate in estimates.items():
                self.estimates.setdefault(cell, {})[count] = estimate
            if failed := [cell for cell in cells if cell not in estimates]:
                return dict.fromkeys(failed, "failed")
            cells.sort(key=lambda cell: estimates[cell].value)
            if count == full:
                break
            outcomes |= self._drop(cells, [estimates[cell] for cell in cells], count, slack)
            cells = [cell for cell in cells if cell not in outcomes]
            if cells == [self.postponed]:
                break
        lowest = estimates[cells[0]].value
        for cell in cells[1:]:
            is_close = estimates[cell].value - lowest <= self.tolerance(lowest)
            outcomes[cell] = "within tolerance" if is_close else "worse"
        return outcomes | {cells[0]: "best"}

    def _affordable(self, cells: list[int], count: int) -> list[int]:
        """Return as many of the first `cells` as can grow to `count`, and let one finish."""
        if self.budget is None:
            return cells
        reached = self.reached
        left = self.budget - sum(reached.values()) - (self.counts[-1] - count)
        costs = np.cumsum([max(count - reached.get(cell, 0), 0) for cell in cells])
        return cells[: max(1, int(np.sum(costs <= left)))]

    def _drop(
        self, cells: list[int], estimates: list[Estimate], count: int, slack: dict[int, float]
    ) -> dict[int, Outcome]:
        """Choose which of the `cells`, which are sorted best first, to drop. Updates `slack`."""
        values = np.array([each.value for each in estimates])
        residuals = np.array([each.residuals for each in estimates])
        products = residuals @ residuals.T
        variances = np.add.outer(products.diagonal(), products.diagonal()) - 2 * products
        # The samples so far are a part of the full count, so that much of its noise is known.
        errors = np.sqrt(variances.clip(min=0) * (1 - count / self.counts[-1]))
        z = -NormalDist().inv_cdf(RISK / (self.size - 1) / (len(self.counts) - 1))
        lead = values - values[:, None] + z * errors  # the most by which a row may beat a column
        np.fill_diagonal(lead, np.inf)
        dropped: dict[int, Outcome] = {}
        worst_first = list(enumerate(cells))[::-1]
        for row, cell in sorted(worst_first, key=lambda each: each[1] == self.incumbent):
            rival = int(lead[row].argmin())
            bound = slack[cell] + lead[row, rival]
            if bound <= (0 if cell == self.incumbent else self.tolerance(values[0])) + 1e-6:
                dropped[cell] = "worse" if lead[row, rival] < -1e-6 else "within tolerance"
                slack[cells[rival]] = max(slack[cells[rival]], bound)
                lead[:, row] = np.inf
        return dropped
