"""Weights as training scripts really save them, read without running a pickle."""

from fidfleet_workers.checkpoints.choice import KeyChoice, chosen_key
from fidfleet_workers.checkpoints.errors import WeightsRefused
from fidfleet_workers.checkpoints.weights import State, load_weights, read_checkpoint

__all__ = ["KeyChoice", "State", "WeightsRefused", "chosen_key", "load_weights", "read_checkpoint"]
