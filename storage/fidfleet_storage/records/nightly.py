"""Watched training runs."""

from collections.abc import Iterator
from dataclasses import dataclass

from fidfleet_storage.records.objects import Kept
from fidfleet_storage.records.result import MetricValue


@dataclass(frozen=True)
class Point:
    """The outcome for one checkpoint's bytes, within one series."""

    digest: str
    checkpoint: str
    step: int | None
    time: float
    job: str | None = None
    fid: MetricValue | None = None
    error: str | None = None
    worse_than: str | None = None  # for a regression, the best checkpoint until then
    worse_by: float | None = None
    superseded: str | None = None  # why its score is known to be wrong; filled in on reading

    def keeps(self) -> Iterator[Kept]:
        """Its job, which later checkpoints are compared with."""
        yield "job", self.job


@dataclass(frozen=True)
class SeenCheckpoint:
    """What a file held while it had a certain ETag or change time, so that it is read once."""

    digest: str
    job: str
    checkpoint: str
    step: int | None
    modified: float

    def keeps(self) -> Iterator[Kept]:
        """Its job, which may not have finished."""
        yield "job", self.job


@dataclass(frozen=True)
class Pass:
    """One look at a watch."""

    watch: str
    time: float
    series: str | None = None
    scored: int = 0
    failed: int = 0
    regressions: int = 0
    error: str | None = None  # what kept it from finishing
