"""Whether the error bar and `compare` tell the truth, on real CIFAR features.

    python benchmarks/calibration.py [--store FOLDER] [--draws 200]

The reference is the 5,000 training images. Samples are drawn with replacement from the 5,000
test images, or from those of half the classes. Features are extracted once into the store.
"""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

import harness

import fidfleet
from fidfleet.config.option_sets import RUN
from fidfleet.metrics.frechet import Factored
from fidfleet.metrics.influence import Z_95, Influence, standard_error
from fidfleet.plan.stager import open_stager
from fidfleet.results.comparison import verdict
from fidfleet.results.finished import finished_job
from fidfleet_storage.moments import Moments
from fidfleet_workers.runtime.cpus import usable_cpus

_shared: list = []


def remember(features: np.ndarray, reference: Factored) -> None:
    _shared[:] = features, reference


def score(chosen: np.ndarray) -> tuple[float, np.ndarray]:
    features, reference = _shared
    influence = Influence.between(Factored.of(Moments.of(features[chosen]).gaussian()), reference)
    distinct, places = np.unique(chosen, return_inverse=True)
    return influence.distance.value, influence.of(features[distinct])[places]


def calibrate(pool: ProcessPoolExecutor, population: int, count: int, draws: int) -> list[object]:
    random = np.random.RandomState(population + count)
    independent = random.randint(population, size=(draws, count))
    # An equally good source with the same noise: four samples in five come out the same.
    fresh = random.randint(population, size=(draws if count < 2048 else draws // 4, count))
    partners = np.where(random.rand(*fresh.shape) < 0.8, independent[: len(fresh)], fresh)
    scored = list(pool.map(score, [*independent, *partners]))
    values = np.array([value for value, _ in scored[:draws]])
    errors = np.array([standard_error(psi) for _, psi in scored[:draws]])
    unpaired = [
        verdict(values[i] - values[j], np.hypot(errors[i], errors[j]))
        for i in range(draws)
        for j in range(i)
    ]
    pairs = zip(scored, scored[draws:], strict=False)
    gaps, gap_errors = np.array([(a - b, standard_error(p - q)) for (a, p), (b, q) in pairs]).T
    paired = list(map(verdict, gaps, gap_errors))
    return [
        f"{values.std(ddof=1):.3f}",
        errors.mean() / values.std(ddof=1),
        f"{np.mean(np.abs(values - values.mean()) <= Z_95 * errors):.1%}",
        f"{1 - unpaired.count('tie') / len(unpaired):.1%}",
        f"{1 - paired.count('tie') / len(paired):.1%} of {len(paired)}",
        gap_errors.mean() / np.sqrt(np.mean(gaps**2)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store")
    parser.add_argument("--draws", type=int, default=200)
    options = parser.parse_args()
    test, train = (harness.CIFAR / f"cifar10-{split}-5k.zip" for split in ("test", "train"))
    result = fidfleet.score(test, reference=train, protocol="torchvision", store=options.store)
    print(f"All 5,000 against 5,000: FID {result.fid:.5f}")
    with open_stager(RUN.parse({"store": options.store})) as stager:
        evidence = finished_job(stager.inputs, result.job)[2]
        inputs = evidence.samples.features, evidence.reference.factored
    cores = usable_cpus()
    os.environ["OMP_NUM_THREADS"] = "1"
    rows: list[list[object]] = [
        ["Samples", "Population", "True spread", "Reported ÷ true", "Interval covers"]
    ]
    rows[0] += ["False calls, unpaired", "False calls, paired", "Paired, reported ÷ true"]
    with ProcessPoolExecutor(cores, get_context("spawn"), remember, inputs) as pool:
        for count in (500, 5000):
            for name, population in (("All classes", 5000), ("Half the classes", 2500)):
                rows.append([count, name, *calibrate(pool, population, count, options.draws)])
                harness.table(f"{options.draws} draws each", rows)


if __name__ == "__main__":
    main()
