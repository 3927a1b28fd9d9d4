"""The Fréchet Inception Distance, with its error bar."""

import numpy as np

from fidfleet.metrics.influence import Z_95, Influence, standard_error
from fidfleet.metrics.metric import Metric, MetricInputs, shared
from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.result import MetricValue


@shared
def _influence(inputs: MetricInputs) -> Influence:
    samples, reference = inputs.samples.factored, inputs.reference.factored
    if len(samples.mean) != len(reference.mean):
        raise BadInput(
            f"{inputs.reference.label} has statistics of {len(reference.mean)} features, and these "
            f"weights give {len(samples.mean)}. Use the weights that made the statistics."
        )
    return Influence.between(samples, reference)


@shared
def sample_influence(inputs: MetricInputs) -> np.ndarray:
    """Return how much each sample raises FID, in the order of the samples."""
    return np.concatenate([_influence(inputs).of(block) for block in inputs.samples.blocks()])


def _compute(inputs: MetricInputs) -> MetricValue:
    distance, stderr = _influence(inputs).distance, standard_error(sample_influence(inputs))
    interval = max(0.0, distance.value - Z_95 * stderr), distance.value + Z_95 * stderr
    terms = {"mean_term": distance.mean_term, "covariance_term": distance.covariance_term}
    return MetricValue(distance.value, stderr, interval, terms)


FID = Metric("fid", _compute, summary="Fréchet distance of features", influence=sample_influence)
