"""How a job's features are made."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PinnedProtocol:
    """A protocol with its weights and precision fixed.

    Attributes:
        id: A hash of the definition, weights and precision. Scores compare only at equal ids.
        weights_sha256: None for a network that has no weights.
        standard_weights: Whether they are the protocol's own weights, and not a user's.
    """

    id: str
    name: str
    weights_sha256: str | None
    standard_weights: bool
    precision: str

    def __str__(self) -> str:
        weights = f", weights {self.weights_sha256[:12]}" if self.weights_sha256 else ""
        return f"{self.name}, {self.precision}{weights}"
