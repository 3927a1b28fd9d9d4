"""Score image generators by Fréchet Inception Distance, in one process or on a fleet."""

from importlib import import_module
from typing import TYPE_CHECKING

from fidfleet_storage import VERSION as __version__
from fidfleet_storage.errors import BadInput, FidfleetError, JobFailed

if TYPE_CHECKING:
    from fidfleet.api import cancel, compare, features, figures, retry, score, status, submit, wait
    from fidfleet.metrics.feature_set import FeatureSet, InMemoryFeatures
    from fidfleet.metrics.frechet import frechet_distance
    from fidfleet.metrics.metric import Metric, MetricInputs
    from fidfleet.metrics.registry import find_metric
    from fidfleet_storage.records.result import MetricValue, Result
    from fidfleet_storage.records.sets import Sample
    from fidfleet_workers.checkpoints import load_weights
    from fidfleet_workers.generators.batch import Batch
    from fidfleet_workers.networks.protocols import Protocol, Weights
    from fidfleet_workers.shard.sample_output import SampleOutput

__all__ = [
    "BadInput",
    "Batch",
    "FeatureSet",
    "FidfleetError",
    "InMemoryFeatures",
    "JobFailed",
    "Metric",
    "MetricInputs",
    "MetricValue",
    "Protocol",
    "Result",
    "Sample",
    "SampleOutput",
    "Weights",
    "__version__",
    "cancel",
    "compare",
    "features",
    "figures",
    "find_metric",
    "frechet_distance",
    "load_weights",
    "retry",
    "score",
    "status",
    "submit",
    "wait",
]

# Where each name lives, if not in `api`. They are imported on first use, so that `import fidfleet`
# loads neither torch nor NumPy.
_MODULES = {
    "fidfleet.metrics.feature_set": ("FeatureSet", "InMemoryFeatures"),
    "fidfleet.metrics.frechet": ("frechet_distance",),
    "fidfleet.metrics.metric": ("Metric", "MetricInputs"),
    "fidfleet.metrics.registry": ("find_metric",),
    "fidfleet_storage.records.result": ("MetricValue", "Result"),
    "fidfleet_storage.records.sets": ("Sample",),
    "fidfleet_workers.checkpoints": ("load_weights",),
    "fidfleet_workers.generators.batch": ("Batch",),
    "fidfleet_workers.networks.protocols": ("Protocol", "Weights"),
    "fidfleet_workers.shard.sample_output": ("SampleOutput",),
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'fidfleet' has no attribute {name!r}")
    module = next((module for module, names in _MODULES.items() if name in names), "fidfleet.api")
    return getattr(import_module(module), name)


def __dir__() -> list[str]:
    return __all__
