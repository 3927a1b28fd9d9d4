"""Takes those new checkpoints to the full count that could be a watch's best."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from fidfleet.nightly.series import with_score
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


def promote(
    new: Sequence[Point],
    best: Point | None,
    watch: Watch,
    template: ImageSet,
    planner: JobPlanner,
    stager: InputStager,
) -> list[Point]:
    """Race the `new` points, which have a first forecast, against each other and the `best` so far.

    Return each of them as far as it was scored. `template` is the watch's set without a checkpoint.
    """
    points, full = [*new, *filter(None, [best])], watch.spec.forecast
    assert full
    with stager.for_many_jobs().nested() as own:
        cells = [_entrant(point, own) for point in points]
        entrants, attached = Entrants(cells, full, planner, own, JobRunner(own)), set[int]()

        def measure(indices: Sequence[int], count: int) -> dict[int, Estimate]:
            if count > template.count and not watch.spec.run.broker:
                for index in set(indices) - attached - {len(new)}:
                    attached.add(index)
                    with suppress(BadInput):  # if training has deleted it, the cache may have it
                        with_checkpoint(template, points[index].checkpoint, own)
            return entrants.measure(indices, count)

        counts = round_counts(
            template.count, full, shard_size_of(template, watch.spec.run.shard_size)
        )
        incumbent = len(new) if best else None
        Race(len(cells), counts, measure, watch.config.tolerance.at, incumbent=incumbent).run()
    for cell in cells:
        if isinstance(cell.error, NoUsableWorker):  # the next pass goes on from here
            raise cell.error
    return [_grown(point, cell) for point, cell in zip(new, cells, strict=False)]


def _entrant(point: Point, stager: InputStager) -> Entrant:
    assert point.first_job
    label = label_history(stager.store, point.first_job)[-1]
    return Entrant(point.checkpoint, find_job(stager.store, point.first_job).samples, label)


def _grown(point: Point, cell: Entrant) -> Point:
    point = with_score(point, cell.result) if cell.result else point
    return replace(point, job=cell.job, error=str(cell.error)) if cell.error else point
