"""How a job's features are made."""

from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True)
class PinnedProtocol:
    """A protocol with its weights and precision fixed.

    Attributes:
        id: A hash of the definition and weights, and of the precision if that is "float16". Scores
            compare only at equal ids.
        weights_sha256: None for a network that has no weights.
        standard_weights: Whether they are the protocol's own weights, and not a user's.
        precision: A request has "auto", "float32" or "float16". A result has what "auto" came to:
            "tf32" if any of its features were computed on tensor cores, and otherwise "float32".
    """

    id: str
    name: str
    weights_sha256: str | None
    standard_weights: bool
    precision: str

    def as_computed(self, used_tf32: bool) -> Self:
        """Return the protocol of a result, in which "auto" has become what was used."""
        if self.precision != "auto":
            return self
        return replace(self, precision="tf32" if used_tf32 else "float32")

    def __str__(self) -> str:
        weights = f", weights {self.weights_sha256[:12]}" if self.weights_sha256 else ""
        return f"{self.name}, {self.precision}{weights}"
