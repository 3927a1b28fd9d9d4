"""How a job's features are made."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PinnedProtocol:
    """A protocol with its weights and precision fixed. Scores compare only at equal `id`."""

    id: str
    name: str
    weights_sha256: str | None
    standard_weights: bool
    precision: str

    def __str__(self) -> str:
        weights = f", weights {self.weights_sha256[:12]}" if self.weights_sha256 else ""
        return f"{self.name}, {self.precision}{weights}"
