"""How many samples sweeps and watches save, and how often they are wrong, on real features.

    python benchmarks/races.py sweep|watch [--features 2048] [--runs 1] [--tolerance 1 2]

The generators are simulated from the Inception features of CIFAR-10's training images, with
balanced labels. A setting or a checkpoint changes three things:

- Guidance moves each sample toward its class's mean, or away from it.
- A share of the samples fail, and are replaced by those of a weak GAN.
- The same noise gives another image for some samples, so that pairing cannot cancel all noise.

The decisions are the product's own `Race`, `is_improving` and `least_regression`, and alarms have
no margin. With fewer features, all the counts shrink in proportion. Tolerances are percentages.
"""

import argparse
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from multiprocessing import get_context

import numpy as np

import harness

import fidfleet
import populations
from cifar_features import features
from fidfleet.config.sweeps import Tolerance
from fidfleet.metrics.forecast import least_count
from fidfleet.metrics.frechet import distance
from fidfleet.metrics.influence import residuals
from fidfleet.nightly.promotion import is_improving
from fidfleet.nightly.regressions import least_regression
from fidfleet.run.racing.race import Estimate, Race, round_counts
from fidfleet_workers.runtime.cpus import usable_cpus

CLASSES, POOL = 10, 50_000


@dataclass(frozen=True, eq=False)
class Model:
    """A simulated generator, whose sample `i` is made from row `order[i]` of the real features."""

    spread: float  # of its samples about their class's mean, where the real one is 1
    failures: float
    order: np.ndarray


class Simulation:
    """Scores simulated models at one width, and remembers each score."""

    def __init__(self, width: int, models: Sequence[Model]) -> None:
        self._width, self.models, self.scale = width, models, width / 2048
        self.full = round(50_000 * self.scale / CLASSES) * CLASSES
        self.counts = round_counts(least_count(width, CLASSES, step=CLASSES), self.full)
        self.estimate = cache(self._estimate)

    def race(
        self,
        cells: Sequence[int],
        tolerance: Tolerance,
        incumbent: int | None = None,
        postponed: int | None = None,
    ) -> tuple[int, dict[int, int]]:
        """Return the winner among some models, and the samples of each."""

        def measure(places: Sequence[int], count: int) -> dict[int, Estimate]:
            return {place: self.estimate(cells[place], count) for place in places}

        roles = (None if each is None else cells.index(each) for each in (incumbent, postponed))
        race = Race(len(cells), self.counts, measure, tolerance.at, None, *roles)
        (winner,) = (cells[place] for place, outcome in race.run().items() if outcome == "best")
        return winner, {cells[place]: count for place, count in race.reached.items()}

    def truth(self, model: int) -> float:
        return self.estimate(model, self.full).value

    def regret(self, winner: int, plausible: Sequence[int]) -> float:
        """The winner's gap to the true best. At full width, only the `plausible` are tried."""
        tried = plausible if self._width == 2048 else range(len(self.models))
        return self.truth(winner) - min(map(self.truth, [winner, *tried]))

    def _estimate(self, index: int, count: int) -> Estimate:
        model, (real, means, failed, chances, reference) = self.models[index], _data(self._width)
        chosen = model.order[:count]
        centres = means[chosen % CLASSES]
        rows = centres + np.float32(model.spread) * (real[chosen] - centres)
        fails = chances[chosen] < model.failures
        rows[fails] = failed[chosen[fails]]
        samples = fidfleet.InMemoryFeatures(rows, classes=CLASSES)
        samples.factored = populations.fitted(rows)
        if count == self.full:
            return Estimate(distance(samples.factored, reference.factored).value)
        inputs = fidfleet.MetricInputs(samples, reference, forecast=self.full)
        metric = fidfleet.find_metric("fid-forecast")
        return Estimate(metric.evaluate(inputs).value, residuals(metric.influence(inputs), CLASSES))


@cache
def _data(width: int) -> tuple:
    random = np.random.RandomState(0)
    real = populations.population("inception", "Matching").rows[:, :width].copy()
    means = real.reshape(-1, CLASSES, width).mean(axis=0)
    reference = features("inception", "test")[:: 2048 // width, :width]
    failed = features("inception", "generated")[:, :width].copy()
    return real, means, failed, random.rand(POOL), fidfleet.InMemoryFeatures(reference)


def reshuffled(random: np.random.RandomState, share: float) -> np.ndarray:
    """A permutation that exchanges a `share` of the samples with others of their classes."""
    places = np.arange(POOL).reshape(-1, CLASSES)
    for column in places.T:
        moved = np.flatnonzero(random.rand(len(column)) < share)
        column[moved] = column[random.permutation(moved)]
    return places.ravel()


def sweep(width: int, tolerances: Sequence[Tolerance], seed: int) -> list[dict[str, float]]:
    """Ten values of guidance by nine of another setting. A step changes a tenth of the images."""
    random = np.random.RandomState(seed)
    axes = [[reshuffled(random, 1)], [np.arange(POOL)]]
    for axis, size in zip(axes, (10, 9), strict=True):
        for _ in range(size - 1):
            axis.append(axis[-1][reshuffled(random, 0.1)])
    models = [
        Model(1 - 0.03 * (i - 4.3) + 0.01 * (j - 5), 0.03 + 0.01 * (j - 4.7) ** 2, first[second])
        for (i, first), (j, second) in product(*map(enumerate, axes))
    ]
    simulation, cells, found = Simulation(width, models), range(len(models)), []
    early = np.array([simulation.estimate(cell, simulation.counts[0]).value for cell in cells])
    for tolerance in tolerances:
        winner, reached = simulation.race(cells, tolerance)
        regret = simulation.regret(winner, np.argsort(early)[:20].tolist())
        usual = len(models) * 8000 * simulation.scale + simulation.full
        found.append(
            {
                "Samples ÷ the usual": sum(reached.values()) / usual,
                "Within the tolerance": regret <= tolerance.at(simulation.truth(winner)),
                "The true best": regret == 0,
            }
        )
    if width == 2048:
        print(
            "The lowest true scores:",
            np.sort([simulation.truth(c) for c in np.argsort(early)[:20].tolist()]).round(3),
        )
        print(
            "Cells by their samples:",
            *zip(*np.unique([*reached.values()], return_counts=True), strict=True),
        )
    return found


def watch(width: int, tolerances: Sequence[Tolerance], seed: int) -> list[dict[str, float]]:
    """100 checkpoints, one a night, that improve for about 20 and then only jitter.

    Any two give other images for a tenth of their samples. After them comes a real regression.
    """
    random = np.random.RandomState(seed)
    failures = 0.03 + 0.6 * np.exp(-np.arange(100) / 5) + random.normal(0, 0.002, 100)
    noise = reshuffled(random, 1)
    models = [Model(1, share, noise[reshuffled(random, 0.05)]) for share in (*failures, 0.08)]
    simulation, found = Simulation(width, models), []
    for tolerance in tolerances:
        best, leader, reached, alarms = None, None, {}, []
        for new in range(len(models)):
            scores = [simulation.estimate(each, reached[each]).value for each in range(new)]
            cells = [each for each in dict.fromkeys([new, leader, best]) if each is not None]
            leader, counts = simulation.race(
                cells, tolerance, best, new if is_improving(scores) else None
            )
            reached |= {each: max(count, reached.get(each, 0)) for each, count in counts.items()}
            best = leader if reached[leader] == simulation.full else best
            alarms.append(_is_regression(simulation, new, scores))
        regret = simulation.regret(best, np.argsort(failures)[:8].tolist())
        found.append(
            {
                "Samples ÷ the usual": sum(list(reached.values())[:100]) / 100 / simulation.full,
                "Scored in full": sum(count == simulation.full for count in reached.values()),
                "Within the tolerance": regret <= tolerance.at(simulation.truth(best)),
                "Any false alarm": any(alarms[:100]),
                "The regression's size": simulation.truth(100) / simulation.truth(best) - 1,
                "It raises an alarm": alarms[100],
            }
        )
        print(f"{tolerance}: {found[-1]}\n" * (width == 2048), end="", flush=True)
    return found


def _is_regression(simulation: Simulation, new: int, earlier: Sequence[float]) -> bool:
    if not earlier:
        return False
    a, b = (simulation.estimate(m, simulation.counts[0]) for m in (new, int(np.argmin(earlier))))
    return a.value - b.value > least_regression(np.linalg.norm(a.residuals - b.residuals), earlier)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["sweep", "watch"])
    parser.add_argument("--features", type=int, default=2048)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--tolerance", type=float, nargs="+", default=[1])
    parser.add_argument("--processes", type=int, default=usable_cpus())
    options = parser.parse_args()
    tolerances = [Tolerance(each, is_percentage=True) for each in options.tolerance]
    run: Callable = partial(globals()[options.kind], options.features, tolerances)
    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(options.processes, get_context("spawn")) as pool:
        runs = list(pool.map(run, range(options.runs)))
    names = list(runs[0][0])
    rows = (
        [str(tolerance), *(float(np.mean([each[place][name] for each in runs])) for name in names)]
        for place, tolerance in enumerate(tolerances)
    )
    title = f"Means of {options.runs} runs at {options.features:,} features"
    harness.table(title, [["Tolerance", *names], *rows])


if __name__ == "__main__":
    main()
