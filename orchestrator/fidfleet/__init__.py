"""Score image generators by Fréchet Inception Distance, in one process or on a fleet."""

from importlib import import_module
from typing import TYPE_CHECKING

from fidfleet_storage import VERSION as __version__
from fidfleet_storage.errors import BadInput, FidfleetError, JobFailed

if TYPE_CHECKING:
    from fidfleet.api import cancel, compare, features, figures, retry, score, status, submit, wait
    from fidfleet.metrics.frechet import frechet_distance
    from fidfleet_storage.records.result import Result
    from fidfleet_workers.checkpoints import load_weights
    from fidfleet_workers.generators.batch import Batch
    from fidfleet_workers.networks.protocols import Protocol, Weights

__all__ = [
    "BadInput",
    "Batch",
    "FidfleetError",
    "JobFailed",
    "Protocol",
    "Result",
    "Weights",
    "__version__",
    "cancel",
    "compare",
    "features",
    "figures",
    "frechet_distance",
    "load_weights",
    "retry",
    "score",
    "status",
    "submit",
    "wait",
]

# Imported on first use, so that `import fidfleet` loads neither torch nor NumPy.
_HOMES = {
    "Batch": "fidfleet_workers.generators.batch",
    "Protocol": "fidfleet_workers.networks.protocols",
    "Result": "fidfleet_storage.records.result",
    "Weights": "fidfleet_workers.networks.protocols",
    "frechet_distance": "fidfleet.metrics.frechet",
    "load_weights": "fidfleet_workers.checkpoints",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'fidfleet' has no attribute {name!r}")
    return getattr(import_module(_HOMES.get(name, "fidfleet.api")), name)


def __dir__() -> list[str]:
    return __all__
