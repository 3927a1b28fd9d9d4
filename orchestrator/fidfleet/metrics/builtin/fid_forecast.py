"""The FID that more samples would give, as `--forecast N` asks for it."""

from fidfleet.metrics.builtin.fid import jackknife
from fidfleet.metrics.forecast import Forecast, forecast, least_count
from fidfleet.metrics.metric import IN_MEMORY, Metric, MetricInputs, shared
from fidfleet_storage.errors import BadInput


def check_forecast(target: int | None, count: int, features: int, classes: int | None) -> int:
    """Return `target`, or raise `BadInput` unless `count` samples can forecast its FID.

    `features` is the width of the network, and `classes` the number of any balanced labels.
    """
    if target is None:
        raise BadInput("fid-forecast needs the count to predict for: MetricInputs(forecast=N).")
    if target < count:
        raise BadInput(
            f"--forecast {target} is below the {count:,} samples that are scored. Raise it, or "
            f"measure that FID with -n {target}."
        )
    if (needed := least_count(features, classes, count)) > count:
        labels = f" and an even share of {classes:,} classes" if classes else ""
        raise BadInput(
            f"A forecast from {count:,} samples would be wrong. With {features:,} features"
            f"{labels}, it needs {needed:,} samples. Give that many, or leave --forecast out."
        )
    return target


@shared
def _forecast(inputs: MetricInputs) -> Forecast:
    samples = inputs.samples
    features = len(samples.factored.mean)
    target = check_forecast(inputs.forecast, samples.count, features, samples.classes)
    return forecast(jackknife(inputs), target)


FID_FORECAST = Metric(
    "fid-forecast",
    lambda inputs: _forecast(inputs).score,
    summary="FID as more samples would give it; ask with --forecast N",
    influence=lambda inputs: _forecast(inputs).influence,
    max_images=IN_MEMORY,
)
