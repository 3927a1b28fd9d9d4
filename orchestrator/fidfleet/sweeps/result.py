"""What a sweep found."""

from dataclasses import dataclass
from typing import Any

from fidfleet.run.racing.race import Outcome
from fidfleet_storage.records.result import MetricValue


@dataclass(frozen=True)
class Cell:
    """One checkpoint with one choice of options, as far as it was scored.

    Attributes:
        checkpoint: Its location, if the generator has one.
        options: All the generator's options, whether or not they were swept.
        job: The id of its last job. None if it could not be planned.
        samples: How many samples it was scored on.
        metrics: Its job's scores on those. Below the full count, they include "fid-forecast".
        outcome: "best"; "worse"; "within tolerance", if it is at most that much better than the
            best; "over budget", if it was still in the running; or "failed".
        message: Why it failed, or which cell it repeats.
        score: Its FID at the full count, by which to compare it. For a cell that was dropped, this
            is a forecast: the winner's FID plus their paired difference.
    """

    checkpoint: str | None
    options: dict[str, Any]
    job: str | None
    samples: int
    metrics: dict[str, MetricValue]
    outcome: Outcome
    message: str | None = None
    score: MetricValue | None = None


@dataclass(frozen=True)
class Sweep:
    """The outcome of `sweep`.

    Attributes:
        best: The winner, whose "fid" was measured at the full count.
        cells: All the cells, in the order of the grid.
        grid: The values that were tried for each option.
        confirmation: With `confirm`, the winner as scored on the next seed.
        tolerance: The difference in FID that did not matter, beside the winner's.
        rounds: The sample count of each round. The last is the full count.
        samples: The samples of all cells together, whether made now or found in the store.
        samples_saved: How many more it would take to score every cell at the full count.
        about: The generator, protocol and reference, as text.
        notes: What a reader of the result should know.
    """

    best: Cell
    cells: tuple[Cell, ...]
    grid: dict[str, list[Any]]
    confirmation: Cell | None
    tolerance: float
    rounds: tuple[int, ...]
    samples: int
    samples_saved: int
    about: dict[str, str]
    notes: tuple[str, ...]
