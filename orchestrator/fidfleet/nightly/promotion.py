"""Takes those new checkpoints to the full count that could be a watch's best."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from fidfleet.nightly.series import best_of, with_score
from fidfleet.nightly.watch import Watch
from fidfleet.plan.generated import shard_size_of, with_checkpoint
from fidfleet.plan.job import JobPlanner
from fidfleet.plan.stager import InputStager
from fidfleet.results.finished import find_job
from fidfleet.results.labels import label_history
from fidfleet.run.many import JobRunner
from fidfleet.run.racing.entrants import Entrant, Entrants
from fidfleet.run.racing.race import Estimate, Race, round_counts
from fidfleet_storage.errors import BadInput, NoUsableWorker
from fidfleet_storage.records.nightly import Point
from fidfleet_storage.records.sets import ImageSet

_STREAK = 3


def is_improving(scores: Sequence[float]) -> bool:
    """Whether each of the latest few scores beat all before it, so that the next likely will."""
    latest = range(len(scores) - _STREAK, len(scores))
    return len(scores) > _STREAK and all(scores[i] < min(scores[:i]) for i in latest)


def promote(
    new: Sequence[Point],
    known: Sequence[Point],
    watch: Watch,
    template: ImageSet,
    planner: JobPlanner,
    stager: InputStager,
) -> list[Point]:
    """Race `new` points, which have a first forecast, against the best of the `known` ones.

    Return any postponed point and then the new ones, each as far as it was scored. While a run
    keeps improving, its newest checkpoint is postponed, since the next will probably beat it.
    Both lists are in step order. `template` is the watch's set without a checkpoint.
    """
    racing, best = [*(point for point in known if point.postponed), *new], best_of(known)
    if not racing:
        return []
    points, full = [*racing, *filter(None, [best])], watch.spec.forecast
    assert full
    may_wait = new and best and is_improving([each.score.value for each in known if each.score])
    postponed = len(racing) - 1 if may_wait else None
    with stager.for_many_jobs().nested() as own:
        cells = [_entrant(point, own) for point in points]
        entrants, attached = Entrants(cells, full, planner, own, JobRunner(own)), set[int]()

        def measure(indices: Sequence[int], count: int) -> dict[int, Estimate]:
            if count > template.count and not watch.spec.run.broker:
                for index in set(indices) - attached - {len(racing)}:
                    attached.add(index)
                    with suppress(BadInput):  # if training has deleted it, the cache may have it
                        with_checkpoint(template, points[index].checkpoint, own)
            return entrants.measure(indices, count)

        counts = round_counts(
            template.count, full, shard_size_of(template, watch.spec.run.shard_size)
        )
        incumbent, tolerance = len(racing) if best else None, watch.config.tolerance.at
        outcomes = Race(len(cells), counts, measure, tolerance, None, incumbent, postponed).run()
    for cell in cells:
        if isinstance(cell.error, NoUsableWorker):  # the next pass goes on from here
            raise cell.error
    return [_grown(point, cells[i], outcomes[i] == "best") for i, point in enumerate(racing)]


def _entrant(point: Point, stager: InputStager) -> Entrant:
    assert point.first_job
    label = label_history(stager.store, point.first_job)[-1]
    return Entrant(point.checkpoint, find_job(stager.store, point.first_job).samples, label)


def _grown(point: Point, cell: Entrant, is_best: bool) -> Point:
    point = with_score(point, cell.result) if cell.result else point
    point = replace(point, postponed=True if is_best and not point.fid else None)
    return replace(point, job=cell.job, error=str(cell.error)) if cell.error else point
