"""Whether the error bar and `compare` tell the truth with far fewer samples than features.

    python benchmarks/calibration.py [--count 500] [--draws 100]

It uses real Inception features of CIFAR-10. forecasts.py covers larger counts.
"""

import argparse
from itertools import combinations

import numpy as np

import harness

import fidfleet
import populations
from fidfleet.metrics.influence import is_noise, standard_error

FID = fidfleet.find_metric("fid")


def calibrate(name: str, count: int, draws: int) -> list[object]:
    rows, random = populations.population("inception", name).rows, np.random.RandomState(count)

    def score(chosen: np.ndarray) -> tuple[fidfleet.MetricValue, np.ndarray]:
        inputs = populations.inputs(rows[chosen], "inception", None, None)
        return FID.evaluate(inputs), FID.influence(inputs)

    scores, gaps = [], []
    for _ in range(draws):
        own, fresh = random.choice(len(rows), (2, count), replace=False)
        # An equally good source with the same noise: four samples in five come out the same.
        (a, of_a), (b, of_b) = score(own), score(np.where(random.rand(count) < 0.8, own, fresh))
        scores.append((a.value, a.stderr))
        gaps.append((a.value - b.value, standard_error(of_a - of_b)))
    unpaired = [(a - b, np.hypot(p, q)) for (a, p), (b, q) in combinations(scores, 2)]
    return [
        *(np.mean(errors) / np.std(values) for values, errors in map(np.transpose, (scores, gaps))),
        *(f"{1 - is_noise(*np.transpose(each)).mean():.1%}" for each in (unpaired, gaps)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--draws", type=int, default=100)
    options = parser.parse_args()
    header = ["Population", "Reported ÷ true", "The same, paired", "False calls", "Paired"]
    names = "Matching", "Eight classes"
    rows = [[name, *calibrate(name, options.count, options.draws)] for name in names]
    harness.table(f"{options.draws} draws of {options.count:,} samples", [header, *rows])


if __name__ == "__main__":
    main()
