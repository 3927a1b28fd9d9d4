"""sFID: the Fréchet distance on an earlier layer of Inception, which keeps position."""

from fidfleet.metrics.frechet import Factored, distance
from fidfleet.results.features import MetricInputs
from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.result import MetricValue


def measure(evidence: MetricInputs) -> dict[str, MetricValue]:
    samples, reference = (
        each.gaussian("spatial") for each in (evidence.samples, evidence.reference)
    )
    if len(samples.mean) != len(reference.mean):
        raise BadInput(
            f"mu_s of {evidence.reference.images.label} has {len(reference.mean)} values, and sFID "
            f"needs {len(samples.mean)}. Give the reference's images, or leave sfid out."
        )
    return {"sfid": MetricValue(distance(Factored.of(samples), Factored.of(reference)).value)}
