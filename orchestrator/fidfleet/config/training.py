"""The options that only Python's `score` and `Scorer` have, for use inside a training job."""

from dataclasses import dataclass
from typing import Annotated

from fidfleet.config.options import Option, options_of


@dataclass(frozen=True, kw_only=True)
class TrainingSpec:
    """How a training job's ranks share the work, and what is kept of it."""

    distributed: Annotated[
        bool, Option("", "Every rank makes this call, shares the work, and gets the result.")
    ] = False
    keep_features: Annotated[
        bool | None,
        Option("", "Store the features of images from memory. Default: only if a store is set."),
    ] = None


TRAINING = options_of(TrainingSpec, "Training")
