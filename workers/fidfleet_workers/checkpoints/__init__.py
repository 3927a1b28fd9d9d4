"""Loads weights from checkpoints as training scripts save them, without running pickled code.

`reading` turns a file or folder into containers of tensors, and `contents` gives each tensor a
dotted name. `sets` finds the groups of tensors that have the model's names, `analysis` checks which
of those sets can be loaded, `selection` picks one or raises an error, and `weights` loads it.
"""

from fidfleet_workers.checkpoints.errors import WeightsRefused, WeightsUnreadable
from fidfleet_workers.checkpoints.reading import read_checkpoint
from fidfleet_workers.checkpoints.weights import default_weights_key, load_weights

__all__ = [
    "WeightsRefused",
    "WeightsUnreadable",
    "default_weights_key",
    "load_weights",
    "read_checkpoint",
]
