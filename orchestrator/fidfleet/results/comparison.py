"""Whether one FID is better than another by more than sampling noise."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from fidfleet.metrics.influence import Z_95, is_noise, standard_error
from fidfleet.results.finished import finished_job, outputs_required
from fidfleet.run.status import superseded_message
from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.result import MetricValue, Result
from fidfleet_workers.networks.weights import WeightsFinder

Verdict = Literal["a", "b", "tie"]


@dataclass(frozen=True)
class Side:
    job: str
    label: str
    fid: MetricValue


@dataclass(frozen=True)
class Comparison:
    a: Side
    b: Side
    difference: float  # a's FID minus b's, so negative favours a
    stderr: float
    interval: tuple[float, float]  # 95%
    paired: bool
    verdict: Verdict  # the better one
    notes: tuple[str, ...]


def verdict(difference: float, stderr: float) -> Verdict:
    if is_noise(difference, stderr):
        return "tie"
    return "a" if difference < 0 else "b"


def unpaired_error(a: MetricValue, b: MetricValue) -> float:
    return math.hypot(a.stderr or 0, b.stderr or 0)


def compare_jobs(weights: WeightsFinder, name_a: str, name_b: str) -> Comparison:
    (_, a, evidence_a), (_, b, evidence_b) = (finished_job(weights, n) for n in (name_a, name_b))
    for each in (a, b):
        if each.superseded:
            raise BadInput(superseded_message(each))
    if obstacles := list(_obstacles(a, b)):
        raise BadInput(
            f"Jobs {a.job} and {b.job} cannot be compared: {'; '.join(obstacles)}. "
            "Score both in the same way."
        )
    first, second = a.samples.generator, b.samples.generator
    paired = bool(first and second and first.seed == second.seed)
    if paired:  # what the shared noise does to both scores cancels
        with outputs_required(f"{a.job} or {b.job}"):
            stderr = standard_error(evidence_a.psi - evidence_b.psi)
    else:
        stderr = unpaired_error(a.metrics["fid"], b.metrics["fid"])
    difference = a.fid - b.fid
    return Comparison(
        a=Side(a.job, a.samples.label, a.metrics["fid"]),
        b=Side(b.job, b.samples.label, b.metrics["fid"]),
        difference=difference,
        stderr=stderr,
        interval=(difference - Z_95 * stderr, difference + Z_95 * stderr),
        paired=paired,
        verdict=verdict(difference, stderr),
        notes=tuple(_remarks(a, b)),
    )


def _obstacles(a: Result, b: Result) -> Iterator[str]:
    if a.protocol.id != b.protocol.id:
        yield f"the protocol differs ({a.protocol} against {b.protocol})"
    if a.reference.id != b.reference.id:
        yield f"the reference differs ({a.reference} against {b.reference})"
    if a.samples.count != b.samples.count:
        yield f"the sample count differs ({a.samples.count:,} against {b.samples.count:,})"


def _remarks(a: Result, b: Result) -> Iterator[str]:
    first, second = a.samples.generator, b.samples.generator
    if first and second and first.prompts != second.prompts:
        yield "The prompts differ, and that alone can move FID."
    if first and second and (first.classes, first.labels) != (second.classes, second.labels):
        yield "The labels differ, and that alone can move FID."
    if a.samples.resolution != b.samples.resolution:
        yield (
            f"The resolution differs ({a.samples.resolution} against {b.samples.resolution}), "
            "and that alone can move FID."
        )
