"""The Fréchet Inception Distance, with its error bar."""

import numpy as np

from fidfleet.metrics.influence import interval
from fidfleet.metrics.jackknife import Jackknife
from fidfleet.metrics.metric import Metric, MetricInputs, shared
from fidfleet.metrics.spectrum import Spectrum
from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.result import MetricValue


@shared
def jackknife(inputs: MetricInputs) -> Jackknife:
    """Compute FID, and read the samples again to find how each one moves it."""
    samples, reference, count = (
        inputs.samples.factored,
        inputs.reference.factored,
        inputs.samples.count,
    )
    if len(samples.mean) != len(reference.mean):
        raise BadInput(
            f"{inputs.reference.label} has statistics of {len(reference.mean)} features, and these "
            f"weights give {len(samples.mean)}. Use the weights that made the statistics."
        )
    may_forecast = inputs.forecast is not None
    return Jackknife(Spectrum.between(samples, reference, count), inputs.samples, may_forecast)


def sample_influence(inputs: MetricInputs) -> np.ndarray:
    """Return how much each sample raises FID, in the order of the samples."""
    return jackknife(inputs).influence


def _compute(inputs: MetricInputs) -> MetricValue:
    found = jackknife(inputs)
    distance, stderr = found.spectrum.distance, found.standard_error(found.influence)
    terms = {"mean_term": distance.mean_term, "covariance_term": distance.covariance_term}
    return MetricValue(distance.value, stderr, interval(distance.value, stderr, 0.0), terms)


FID = Metric("fid", _compute, summary="Fréchet distance of features", influence=sample_influence)
