"""The rules for dropping cells and raising alarms, on scores that are means of normal values."""

import numpy as np
import pytest

from fidfleet.metrics.influence import residuals
from fidfleet.nightly.regressions import least_regression
from fidfleet.run.racing.race import Estimate, Race, round_counts

COUNTS = round_counts(50, 1250)


def race(values, tolerance=0.0, failing=(), **rules):
    """`values` has a row for each cell. `failing` has pairs of a cell and a count."""

    def measure(cells, count):
        rows = {cell: values[cell, :count] for cell in cells if (cell, count) not in failing}
        return {cell: Estimate(row.mean(), residuals(row)) for cell, row in rows.items()}

    found = Race(len(values), COUNTS, measure, lambda fid: tolerance, **rules)
    return found.run(), found.reached


def cells(means, seed=0, shared=0.0):
    random = np.random.RandomState(seed)
    return np.c_[means] + random.randn(len(means), 1250) + shared * random.randn(1250)


def test_rounds_double_in_whole_shards():
    assert round_counts(2000, 50_000) == [2000, 4000, 8000, 16_000, 32_000, 50_000]
    assert round_counts(2250, 10_000, 1000) == [2250, 5000, 10_000]
    assert round_counts(2000, 1500) == [1500]


@pytest.mark.parametrize("tolerance", [0, 0.1])
def test_the_winner_is_within_the_tolerance_in_95_of_100_runs(tolerance):
    """The hardest case: many rivals, each just beyond the tolerance."""
    wrong = 0
    for seed in range(100):
        values = cells([0] + [tolerance + 0.05] * 29, seed)
        outcomes, _ = race(values, tolerance)
        (winner,) = (cell for cell, outcome in outcomes.items() if outcome == "best")
        wrong += values[winner].mean() - values.mean(axis=1).min() > tolerance
    assert wrong <= 5


def test_shared_noise_does_not_delay_the_decision():
    outcomes, reached = race(cells([1.5, 0, 3, 2], shared=100))
    assert outcomes == {0: "worse", 1: "best", 2: "worse", 3: "worse"}
    assert reached == {0: 50, 1: 1250, 2: 50, 3: 50}


def test_steps_within_the_tolerance_do_not_add_up():
    """Cell 0 gives way to 1, which may be 0.07 worse. Later, 1 and 2 are just as close."""
    scores = {50: [0.01, 0, 0], 100: [None, 0.01, 0], 200: [None, 0, 0.2]}
    errors = {50: [0.03, 0, 1], 100: [None, 0.03, 0], 200: [None, 0, 0]}

    def measure(cells, count):
        values, noise = scores.get(count, scores[200]), errors.get(count, errors[200])
        return {cell: Estimate(values[cell], np.eye(3)[cell] * noise[cell]) for cell in cells}

    assert Race(3, COUNTS, measure, lambda fid: 0.1).run()[1] == "best"


def test_a_cell_that_fails_late_gives_way_to_the_one_that_it_put_out():
    outcomes, reached = race(cells([0, 2, 4]), failing=[(0, 1250)])
    assert (outcomes, reached[1]) == ({0: "failed", 1: "best", 2: "worse"}, 1250)
    assert race(cells([0, 2]), failing=[(0, 50), (1, 1250)])[0] == {0: "failed", 1: "failed"}


@pytest.mark.parametrize("budget", [1700, 1750, 2500, 6000])
def test_a_budget_is_never_passed_and_the_winner_is_still_finished(budget):
    outcomes, reached = race(cells([0] * 10), budget=budget)
    assert sum(reached.values()) <= budget
    assert "over budget" in outcomes.values()
    assert [reached[cell] for cell, outcome in outcomes.items() if outcome == "best"] == [1250]


def test_an_incumbent_wins_a_tie_and_loses_to_a_better_cell():
    base = cells([0])[0]
    assert race(np.stack([base - 0.05, base]), 0.1, incumbent=1)[0][1] == "best"
    assert race(np.stack([base - 0.15, base]), 0.1, incumbent=1)[0][0] == "best"


def alarms(scores, stderr):
    return [
        night
        for night in range(1, len(scores))
        if scores[night] - min(scores[:night]) > least_regression(stderr, scores[:night])
    ]


def test_a_long_flat_run_raises_no_alarm_against_its_luckiest_point():
    runs = np.random.RandomState(0).randn(100, 100)
    assert sum(bool(alarms(run, np.sqrt(2))) for run in runs) <= 5
    naive = [(run - np.minimum.accumulate(run) > 1.96 * np.sqrt(2)).any() for run in runs]
    assert sum(naive) > 90


def test_jitter_is_learned_and_neither_a_trend_nor_a_spike_hides_a_regression():
    jitter = np.random.RandomState(0).randn(80)
    assert not [night for night in alarms(jitter, 0.01) if night > 20]
    assert alarms([*jitter, 12], 0.01)[-1] == 80
    assert alarms([200, 100, 60, 40, 30, 25, 22, 20, 21, 22, 23, 24, 25], 0.1) == [8, 9, 10, 11, 12]
    assert alarms([20, 90, 20, 20, 22], 0.1) == [1, 4]
