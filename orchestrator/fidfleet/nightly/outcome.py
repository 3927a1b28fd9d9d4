"""What a pass over a watch did, as text, JSON and an exit status."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from fidfleet.nightly.retention import Freed
from fidfleet_storage.errors import FidfleetError
from fidfleet_storage.records.nightly import Point


@dataclass
class Outcome:
    """What one pass over a watch did.

    Attributes:
        series: The id of the series that it added to.
        points: The checkpoints that this pass scored, or failed to score.
        waiting: The paths of checkpoints that are still being written.
        stale: A warning that no checkpoint is recent, or that none exists.
        freed: What its `keep` freed in the store.
        error: What kept the pass from finishing.
    """

    watch: str
    series: str | None = None
    points: list[Point] = field(default_factory=list)
    waiting: list[str] = field(default_factory=list)
    stale: str | None = None
    freed: Freed = field(default_factory=Freed)
    error: FidfleetError | None = None

    def lines(self) -> list[str]:
        """Describe everything but the error, in one sentence for each finding."""
        waiting = (f"{location} is still being written." for location in self.waiting)
        lines = [*map(describe_point, self.points), *waiting, *filter(None, [self.stale])]
        if self.freed.bytes:
            lines.append(f"freed {self.freed.bytes / 1e6:,.1f} MB in the store.")
        if self.freed.put_off:
            lines.append(
                f"{self.freed.put_off / 1e6:,.1f} MB cannot be freed until a later pass. "
                "To see what keeps it: fidfleet store usage"
            )
        return lines if lines or self.error else ["nothing new."]


def summarise(outcomes: Sequence[Outcome]) -> dict[str, object]:
    """Combine the outcomes of several watches, as `nightly --once --json` prints them."""
    points = [
        {"watch": outcome.watch, **asdict(point), "regression": bool(point.worse_than)}
        for outcome in outcomes
        for point in outcome.points
    ]
    return {
        "scored": [point for point in points if not point["error"]],
        "failed": [point for point in points if point["error"]],
        "waiting": [location for outcome in outcomes for location in outcome.waiting],
        "stale": {outcome.watch: outcome.stale for outcome in outcomes if outcome.stale},
        "freed": {
            outcome.watch: outcome.freed.bytes for outcome in outcomes if outcome.freed.bytes
        },
        "errors": {outcome.watch: str(outcome.error) for outcome in outcomes if outcome.error},
    }


def exit_status(outcomes: Sequence[Outcome]) -> int:
    """3 after a regression, or else the highest status of any error. A failed checkpoint is 1."""
    points = [point for outcome in outcomes for point in outcome.points]
    if any(point.worse_than for point in points):
        return 3
    statuses = [outcome.error.exit_status for outcome in outcomes if outcome.error]
    return max([int(any(point.error for point in points)), *statuses])


def describe_point(point: Point) -> str:
    """Describe a checkpoint's score, regression or error."""
    if point.error:
        return f"{point.checkpoint} could not be scored. {point.error}"
    text = f"{point.checkpoint} has FID {point.score}"
    if point.worse_than:
        return f"{text}, which is {point.worse_by:.3f} worse than {point.worse_than}."
    if point.postponed:
        return f"{text}. It is the best so far, and the next pass measures it unless it is beaten."
    return f"{text}."
