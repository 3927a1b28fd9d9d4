"""The share of samples that are near-copies of reference images, or of each other."""

from dataclasses import replace
from typing import TYPE_CHECKING

from fidfleet.metrics.metric import Metric, MetricInputs, shared
from fidfleet_storage.records.result import MetricValue

if TYPE_CHECKING:
    from fidfleet.metrics.copy_search import Copies


@shared
def search(inputs: MetricInputs) -> "Copies":
    """Find the samples that are near-copies, by comparing the thumbnails of both sets."""
    from fidfleet.metrics.copy_search import find_copies

    samples, reference = (each.rows("thumbnails") for each in (inputs.samples, inputs.reference))
    return find_copies(samples, reference, inputs.device)


def _copies(inputs: MetricInputs) -> MetricValue:
    return MetricValue(search(inputs).copied.mean(), details={"searched": inputs.reference.count})


def _duplicates(inputs: MetricInputs) -> MetricValue:
    return MetricValue(search(inputs).duplicated.mean(), details={"searched": inputs.samples.count})


COPIES = Metric(
    "copies",
    _copies,
    summary="Share of samples that copy a real image",
    format=".2%",
    outputs=("thumbnails",),
    needs_reference_images=True,
    max_images=2_000_000,
    brings=("duplicates",),
)
DUPLICATES = replace(
    COPIES,
    name="duplicates",
    compute=_duplicates,
    brings=(),
    summary="Share of samples that copy another",
)
