"""The error for a checkpoint that can be read, but not loaded into the model."""

from fidfleet_storage.errors import BadInput


class WeightsRefused(BadInput):
    """A checkpoint's weights are ambiguous, partly unused, or do not fit the model."""
