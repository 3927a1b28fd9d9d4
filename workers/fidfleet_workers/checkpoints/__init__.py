"""Weights as training scripts really save them, read without running a pickle.

`reading` turns a file or folder into containers of tensors, and `contents` names each tensor.
`sets` finds those that have the model's names, `survey` accounts for the rest, `selection` picks
one set or refuses, and `weights` loads it.
"""

from fidfleet_workers.checkpoints.choice import KeyChoice, chosen_key
from fidfleet_workers.checkpoints.errors import WeightsRefused, WeightsUnreadable
from fidfleet_workers.checkpoints.reading import read_checkpoint
from fidfleet_workers.checkpoints.weights import State, load_weights

__all__ = [
    "KeyChoice",
    "State",
    "WeightsRefused",
    "WeightsUnreadable",
    "chosen_key",
    "load_weights",
    "read_checkpoint",
]
