"""sFID: the Fréchet distance on an earlier layer of Inception, which keeps spatial position."""

from fidfleet.metrics.frechet import Factored, distance
from fidfleet.metrics.metric import Metric, MetricInputs
from fidfleet_storage.errors import BadInput


def _compute(inputs: MetricInputs) -> float:
    samples, reference = inputs.samples.gaussian("spatial"), inputs.reference.gaussian("spatial")
    if len(samples.mean) != len(reference.mean):
        raise BadInput(
            f"mu_s of {inputs.reference.label} has {len(reference.mean)} values, and sFID "
            f"needs {len(samples.mean)}. Give the reference's images, or leave sfid out."
        )
    return distance(Factored.of(samples), Factored.of(reference)).value


SFID = Metric(
    "sfid", _compute, summary="FID on spatial features", network="inception", outputs=("spatial",)
)
