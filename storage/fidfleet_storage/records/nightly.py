"""The records of a watch, which scores the checkpoints of a training run as they appear."""

from collections.abc import Iterator
from dataclasses import dataclass

from fidfleet_storage.records.objects import Kept
from fidfleet_storage.records.result import MetricValue


@dataclass(frozen=True)
class Point:
    """One checkpoint's score, or its failure, within a series of comparable scores.

    Attributes:
        digest: The hash of the checkpoint's bytes.
        step: The training step, if it is known.
        fid: Its measured score at the watch's full count.
        worse_than: For a regression, the best checkpoint until then.
        worse_by: For a regression, how far the FID is above that checkpoint's.
        superseded: Why the score is known to be wrong. It is filled in on reading.
        forecast: In place of `fid`, the forecast of a checkpoint that stopped below the full count.
        samples: For a watch with forecasts, the count of its last `job`.
        first_job: For such a watch, its job at the first count, which all checkpoints have.
        postponed: Set if it is the best so far, and the next pass decides on its full count.
    """

    digest: str
    checkpoint: str
    step: int | None
    time: float
    job: str | None = None
    fid: MetricValue | None = None
    error: str | None = None
    worse_than: str | None = None
    worse_by: float | None = None
    superseded: str | None = None
    forecast: MetricValue | None = None
    samples: int | None = None
    first_job: str | None = None
    postponed: bool | None = None

    @property
    def score(self) -> MetricValue | None:
        """Its FID at the full count, whether measured or forecast."""
        return self.fid or self.forecast

    def keeps(self) -> Iterator[Kept]:
        """List what gc must keep: the jobs, which later checkpoints are compared with."""
        yield "job", self.job
        yield "job", self.first_job


@dataclass(frozen=True)
class SeenCheckpoint:
    """Caches a checkpoint's hash and job by its ETag or change time, so that it is read once.

    Attributes:
        allows_tf32: Set if the watch had the precision "auto".
    """

    digest: str
    job: str
    checkpoint: str
    step: int | None
    modified: float
    allows_tf32: bool | None = None

    def keeps(self) -> Iterator[Kept]:
        """List what gc must keep: the job, which may not have finished."""
        yield "job", self.job


@dataclass(frozen=True)
class Pass:
    """The outcome of one run of a watch, which looks for new checkpoints and scores them.

    Attributes:
        scored: The number of checkpoints that were scored.
        failed: The number that could not be scored.
        regressions: The number that were worse than an earlier one.
        error: What kept the pass from finishing.
    """

    watch: str
    time: float
    series: str | None = None
    scored: int = 0
    failed: int = 0
    regressions: int = 0
    error: str | None = None
