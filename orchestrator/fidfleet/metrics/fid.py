"""FID, with its error bar."""

from fidfleet.metrics.influence import Z_95, standard_error
from fidfleet.results.features import MetricInputs
from fidfleet_storage.records.result import MetricValue


def measure(evidence: MetricInputs) -> dict[str, MetricValue]:
    distance, stderr = evidence.influence.distance, standard_error(evidence.psi)
    interval = max(0.0, distance.value - Z_95 * stderr), distance.value + Z_95 * stderr
    terms = {"mean_term": distance.mean_term, "covariance_term": distance.covariance_term}
    return {"fid": MetricValue(distance.value, stderr, interval, terms)}
