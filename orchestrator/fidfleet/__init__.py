"""Score image generators by Fréchet Inception Distance, in one process or on a fleet.

To read the code, start at `api.score`. A request passes through `run.scoring`, `plan.job`,
`run.jobs`, an executor (`run.local_executor` or `run.fleet_executor`) and `run.reduce`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from fidfleet_storage import VERSION as __version__
from fidfleet_storage.errors import BadInput, FidfleetError, JobFailed

if TYPE_CHECKING:
    from fidfleet.api import cancel as cancel
    from fidfleet.api import compare as compare
    from fidfleet.api import features as features
    from fidfleet.api import figures as figures
    from fidfleet.api import list_jobs as list_jobs
    from fidfleet.api import retry as retry
    from fidfleet.api import score as score
    from fidfleet.api import status as status
    from fidfleet.api import submit as submit
    from fidfleet.api import wait as wait
    from fidfleet.metrics.feature_set import FeatureSet as FeatureSet
    from fidfleet.metrics.feature_set import InMemoryFeatures as InMemoryFeatures
    from fidfleet.metrics.frechet import frechet_distance as frechet_distance
    from fidfleet.metrics.metric import Metric as Metric
    from fidfleet.metrics.metric import MetricInputs as MetricInputs
    from fidfleet.metrics.registry import find_metric as find_metric
    from fidfleet.sweeps.api import sweep as sweep
    from fidfleet.training.scorer import Scorer as Scorer
    from fidfleet_storage.records.result import MetricValue as MetricValue
    from fidfleet_storage.records.result import Result as Result
    from fidfleet_storage.records.sets import Sample as Sample
    from fidfleet_workers.checkpoints import load_weights as load_weights
    from fidfleet_workers.generators.batch import Batch as Batch
    from fidfleet_workers.networks.protocols import Protocol as Protocol
    from fidfleet_workers.networks.protocols import Weights as Weights
    from fidfleet_workers.shard.sample_output import SampleOutput as SampleOutput

# The public names, by the module that defines them. Each is imported on first use, so that
# `import fidfleet` loads neither torch nor NumPy. Type checkers read the imports above instead,
# where `x as x` marks a name as public, so a new name must be added in both places.
_EXPORTS = {
    "fidfleet.api": "cancel compare features figures list_jobs retry score status submit wait",
    "fidfleet.metrics.feature_set": "FeatureSet InMemoryFeatures",
    "fidfleet.metrics.frechet": "frechet_distance",
    "fidfleet.metrics.metric": "Metric MetricInputs",
    "fidfleet.metrics.registry": "find_metric",
    "fidfleet.sweeps.api": "sweep",
    "fidfleet.training.scorer": "Scorer",
    "fidfleet_storage.records.result": "MetricValue Result",
    "fidfleet_storage.records.sets": "Sample",
    "fidfleet_workers.checkpoints": "load_weights",
    "fidfleet_workers.generators.batch": "Batch",
    "fidfleet_workers.networks.protocols": "Protocol Weights",
    "fidfleet_workers.shard.sample_output": "SampleOutput",
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = ["BadInput", "FidfleetError", "JobFailed", "__version__", *_MODULE_OF]


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'fidfleet' has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return __all__
