"""The classes that declare a metric and hold its inputs."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import wraps
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np

from fidfleet.metrics.feature_set import FeatureSet, PerSample
from fidfleet.metrics.influence import interval, standard_error
from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.result import MetricValue
from fidfleet_workers.shard.sample_output import SampleOutput

T = TypeVar("T")

IN_MEMORY = 500_000
"""The most images in a set, for a metric that holds all its features at once."""


@dataclass(frozen=True, eq=False)
class MetricInputs:
    """The two feature sets that a metric is computed from, and the resources that it may use.

    Args:
        samples: The set that is being scored.
        reference: The real images, or their statistics.
        device: The torch device for heavy arithmetic. None means CUDA, if there is a GPU.
        weights: Returns the path of the network's weights, which it may first have to fetch.
        forecast: The number of samples whose FID `fid-forecast` predicts.
    """

    samples: FeatureSet
    reference: FeatureSet
    device: str | None = None
    weights: Callable[[], Path | None] = lambda: None
    forecast: int | None = None
    _shared: dict[object, Any] = field(default_factory=dict, init=False, repr=False)


@dataclass(frozen=True)
class Metric:
    """One number that fidfleet can report. Its needs are checked before any work is done.

    Args:
        name: As `--metrics` and results spell it.
        compute: Given `MetricInputs`, returns a number, or a `MetricValue` to add details.
        summary: One line for `fidfleet metrics`.
        better: Which direction is better, "lower" or "higher".
        influence: Returns how much each sample moves the metric. For a mean over samples, that is
            simply each sample's value. With it, the metric has an error bar and works in `compare`.
        format: A format spec for the value, such as ".1%". The default has three decimals.
        revision: Raise it whenever the same inputs would give another value, so that stored
            results are not reused.
        network: "inception" if it works only under a protocol with that network.
        outputs: What it reads beyond the features: "spatial", "thumbnails" or a `SampleOutput`.
        needs_reference_images: Whether it reads rows of the reference, not only its Gaussian.
        needs_names: Whether it reads the names, labels or captions of the samples.
        min_images: The smallest set that it can be computed on.
        max_images: The largest such set, if it holds a whole set in memory.
        brings: The names of other metrics that are always reported with it.
    """

    name: str
    compute: Callable[[MetricInputs], float | MetricValue]
    _: KW_ONLY
    summary: str = ""
    better: Literal["lower", "higher"] = "lower"
    influence: Callable[[MetricInputs], np.ndarray] | None = None
    format: str = ""
    revision: int = 1
    network: Literal["inception"] | None = None
    outputs: tuple[PerSample, ...] = ()
    needs_reference_images: bool = False
    needs_names: bool = False
    min_images: int = 2
    max_images: int | None = None
    brings: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        format(0.0, self.format)  # raises for a bad format spec now, not after a job has run
        if self.better not in ("lower", "higher"):
            raise ValueError('better must be "lower" or "higher"')

    @property
    def sample_outputs(self) -> list[SampleOutput]:
        """Those of its `outputs` that it defines itself."""
        return [output for output in self.outputs if isinstance(output, SampleOutput)]

    def evaluate(self, inputs: MetricInputs) -> MetricValue:
        """Compute the metric, with its error bar if it has one.

        Args:
            inputs: The two feature sets.
        """
        found = self.compute(inputs)
        result = found if isinstance(found, MetricValue) else MetricValue(found)
        value = float(result.value)
        details = {name: np.asarray(each).item() for name, each in result.details.items()}
        if self.influence and result.stderr is None:
            stderr = standard_error(self.influence(inputs), inputs.samples.classes)
            result = MetricValue(value, stderr, interval(value, stderr))
        if not math.isfinite(value + (result.stderr or 0)):
            raise BadInput(f"The metric {self.name} is NaN or infinite here. Leave it out.")
        return replace(result, value=value, details=details)

    def takes(self, count: int) -> bool:
        """Whether it can be computed on a set of this size.

        Args:
            count: The number of images.
        """
        return self.min_images <= count <= (self.max_images or count)


def shared(function: Callable[[MetricInputs], T]) -> Callable[[MetricInputs], T]:
    """Decorate a step that several metrics or plots need, so that it runs once for each input."""

    @wraps(function)
    def cached(inputs: MetricInputs) -> T:
        if function not in inputs._shared:
            inputs._shared[function] = function(inputs)
        result: T = inputs._shared[function]
        return result

    return cached
