"""Whether forecasts, error bars and `compare` tell the truth, on real features of CIFAR-10.

    python benchmarks/forecasts.py [--network inception] [--counts 2500 5000 --draws 20 40]

Each draw is a random part of a population, and the truth is the FID of all of it. The spread of
draws from a finite population is too small by √(1 − n/N), which is corrected for. Scores are kept
beside the features until the metrics' code changes, so a run can be interrupted or extended.
"""

import argparse
import json
import os
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

import harness

import populations
from cifar_features import FOLDER
from fidfleet_storage.digest import make_id
from fidfleet_workers.runtime.cpus import usable_cpus

Case = tuple[str, bool]
"""A population's name, and whether its labels are balanced."""

CASES: list[Case] = [
    ("Matching", False),
    ("Matching", True),
    ("1,000 classes", True),
    ("Eight classes", False),
    ("Eight classes", True),
    ("Low diversity", False),
    ("Low diversity", True),
    ("A GAN's samples", False),
    ("Imbalanced", False),
    ("Imbalanced", True),
    ("Degraded", False),
    ("Degraded", True),
]
_MATHEMATICS = ("spectrum", "jackknife", "forecast", "influence", "frechet")


def draws(network: str, case: Case, count: int, number: int) -> dict[str, np.ndarray]:
    """Score `number` draws, which are disjoint until the population is used up."""
    name, balanced = case
    code = [
        (harness.ROOT / f"orchestrator/fidfleet/metrics/{m}.py").read_text() for m in _MATHEMATICS
    ]
    path = FOLDER / "draws" / f"{make_id(network, case, count, code)}.json"
    path.parent.mkdir(exist_ok=True)
    found = defaultdict(list, json.loads(path.read_text()) if path.exists() else {})
    if len(found["fid"]) < number:
        whole = populations.population(network, name)
        size, random = len(whole.rows), np.random.RandomState(count)
        found["size"], found["truth"] = size, found["truth"] or populations.fid(whole.rows, network)
        orders = [whole.order(random, balanced) for _ in range(number)]
        parts = [o[i : i + count] for o in orders for i in range(0, size - count + 1, count)]
        for part in parts[len(found["fid"]) : number]:
            classes = whole.classes if balanced else None
            inputs = populations.inputs(whole.rows[part], network, classes, size)
            for metric in ("fid", "fid-forecast"):
                score = populations.evaluate(metric, inputs)
                found[metric].append([score.value, score.stderr])
            path.write_text(json.dumps(found))
        populations.population.cache_clear()
    return {key: np.array(v[:number] if "fid" in key else v) for key, v in found.items()}


def row(found: dict[str, np.ndarray], count: int) -> Iterator[object]:
    (plain, plain_errors), (forecasts, errors) = found["fid"].T, found["fid-forecast"].T
    truth, finite = float(found["truth"]), np.sqrt(1 - count / found["size"])
    yield from (truth, plain.mean(), forecasts.mean())
    yield f"{1 - abs(forecasts.mean() - truth) / (plain.mean() - truth):.1%}"
    yield f"{np.sum(np.abs(forecasts - truth) <= 1.96 * errors)} of {len(errors)}"
    for values, reported in ((plain, plain_errors), (forecasts, errors)):
        yield np.sqrt(np.mean(reported**2)) * finite / values.std(ddof=1)


def pooled(groups: list[dict[str, np.ndarray]], count: int) -> Iterator[object]:
    """The same figures over several cases, each with its errors in units of its own."""
    rows = [list(row(found, count)) for found in groups]
    yield from ("", "", "", f"{np.mean([float(each[3][:-1]) for each in rows]):.1f}%")
    held, of = np.sum([list(map(int, each[4].split(" of "))) for each in rows], axis=0)
    yield f"{held} of {of}, {held / of:.1%}"
    yield from (np.mean([each[column] ** -2 for each in rows]) ** -0.5 for column in (5, 6))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", default="inception")
    parser.add_argument("--counts", type=int, nargs="+", default=[2000, 2500, 5000])
    parser.add_argument("--draws", type=int, nargs="+", default=[10, 20, 20], help="for each count")
    parser.add_argument("--tuning", action="store_true", help="leave out the held-out populations")
    parser.add_argument("--processes", type=int, default=usable_cpus())
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    header = ["Population", "Labels", "Truth", "Plain FID", "Forecast", "Gap removed"]
    header += ["Interval holds", "Reported ÷ true, FID", "Reported ÷ true, forecast"]
    with ProcessPoolExecutor(options.processes, get_context("spawn")) as pool:
        for count, number in zip(options.counts, options.draws, strict=True):
            cases = [
                (name, balanced)
                for name, balanced in CASES
                if not (options.tuning and name in populations.HELD_OUT)
                and not (name == "1,000 classes" and (count % 1000 or count < 2000))
            ]
            tasks = [pool.submit(draws, options.network, case, count, number) for case in cases]
            found = {case: task.result() for case, task in zip(cases, tasks, strict=True)}
            rows = [
                [name, "balanced" if balanced else "random", *row(each, count)]
                for (name, balanced), each in found.items()
            ]
            held_out = [each for (name, _), each in found.items() if name in populations.HELD_OUT]
            rows += [["Held out", "", *pooled(held_out, count)]] if held_out else []
            rows.append(["All", "", *pooled(list(found.values()), count)])
            harness.table(f"{options.network}, from {count:,} samples", [header, *rows])


if __name__ == "__main__":
    main()
