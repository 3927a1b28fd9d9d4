"""Runs a sweep. It stores only jobs, so running it again resumes it, even with a wider grid."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from fidfleet.config.specs import GeneratorSpec
from fidfleet.config.sweeps import SweepSpec
from fidfleet.metrics.forecast import least_count
from fidfleet.metrics.influence import interval
from fidfleet.metrics.metric import IN_MEMORY
from fidfleet.plan.generated import shard_size_of, with_seed
from fidfleet.plan.job import JobPlanner
from fidfleet.plan.requirements import check_count, widest
from fidfleet.plan.stager import open_stager
from fidfleet.run.labelling import label_of
from fidfleet.run.many import JobRunner
from fidfleet.run.racing.entrants import Entrant, Entrants, at_full_count
from fidfleet.run.racing.race import Outcome, Race, round_counts
from fidfleet.sweeps.cells import PlannedCell, plan_cells
from fidfleet.sweeps.files import check_destination, write_sweep
from fidfleet.sweeps.result import Cell, Sweep
from fidfleet.sweeps.settings import Settings
from fidfleet_storage.errors import BadInput, FidfleetError, JobFailed
from fidfleet_storage.records.result import MetricValue
from fidfleet_storage.records.sets import ImageSet
from fidfleet_workers.generators.registry import model_id


def run_sweep(spec: SweepSpec) -> Sweep:
    """Race the cells of a sweep, in this process or on the fleet, and write any `out` files."""
    paths = [Path(each).expanduser() for each in spec.search.out]
    for path in paths:
        check_destination(path)
    found = _sweep(spec)
    for path in paths:
        write_sweep(found, path)
    return found


def _sweep(spec: SweepSpec) -> Sweep:
    search, score = spec.search, spec.score
    assert isinstance(score.samples, GeneratorSpec)
    full = score.samples.sampling.n
    with open_stager(score.run, score.outputs.progress) as opened:
        stager = opened.for_many_jobs()
        planner, planned = JobPlanner(score, stager), plan_cells(spec, stager)
        settings = Settings.of([cell.checkpoint for cell in planned], search.grid)
        by_set = _distinct(planned, settings, spec)
        cells = list(by_set.values())
        if not cells:
            raise _all_failed([c.samples for c in planned if isinstance(c.samples, BadInput)])
        check_count(planner.metrics, cells[0].samples.label, full)
        counts = _counts(spec, cells[0].samples, planner)
        entrants = Entrants(cells, full, planner, stager, JobRunner(stager))
        budget = _budget(spec, len(cells), counts)
        race = Race(len(cells), counts, entrants.measure, search.tolerance.at, budget)
        try:
            outcomes = race.run()
            if (first := next((i for i, o in outcomes.items() if o == "best"), None)) is None:
                raise _all_failed([cell.error for cell in cells if cell.error])
            again = _confirm(cells[first], entrants) if search.confirm else None
        except KeyboardInterrupt:
            stager.progress.note("Finished shards are kept, and the same command resumes.")
            raise
    scored = {
        cell.samples.id: _cell(cell, outcomes[index], race.beside(index, first), full)
        for index, cell in enumerate(cells)
    }
    listed, winner = tuple(_listed(planned, by_set, scored)), cells[first].result
    assert winner
    best = next(cell for cell in listed if cell.outcome == "best")
    used = sum(race.reached.values()) + (full if again else 0)
    return Sweep(
        best=best,
        cells=listed,
        grid=search.grid,
        confirmation=_at(best, _cell(again, "best", None, full)) if again else None,
        tolerance=search.tolerance.at(winner.fid),
        rounds=tuple(counts),
        samples=used,
        samples_saved=full * len(race.reached) - sum(race.reached.values()),
        about={
            "generator": f"{score.samples.model.generator}, seed {score.samples.sampling.seed}",
            "protocol": str(winner.protocol),
            "reference": str(replace(winner.reference, label=planner.reference.label)),
        },
        notes=(*_notes(listed, best, settings, counts, spec), *winner.notes),
    )


def _distinct(
    planned: Sequence[PlannedCell], settings: Settings, spec: SweepSpec
) -> dict[str, Entrant]:
    """Return an entrant for each distinct set by its id, with those of one model side by side."""
    by_model: dict[str, dict[str, Entrant]] = {}
    for cell in planned:
        if isinstance(samples := cell.samples, ImageSet) and samples.generator:
            title = settings.title(cell.checkpoint, cell.options)
            entrant = Entrant(title, samples, label_of(spec.score))
            by_model.setdefault(model_id(samples.generator), {}).setdefault(samples.id, entrant)
    return {key: each for entrants in by_model.values() for key, each in entrants.items()}


def _counts(spec: SweepSpec, samples: ImageSet, planner: JobPlanner) -> list[int]:
    """Choose the rounds. Each is a whole number of shards, so that the next reuses them all."""
    assert samples.generator
    if spec.search.exhaustive:
        return [samples.count]
    step, classes = (
        shard_size_of(samples, spec.score.run.shard_size),
        samples.generator.balanced_classes,
    )
    least = max(metric.min_images for metric in planner.metrics)
    first = least_count(widest(planner.protocols), classes, least, step)
    *early, full = round_counts(first, samples.count)
    return [*(count for count in early if count <= IN_MEMORY), full]


def _budget(spec: SweepSpec, cells: int, counts: Sequence[int]) -> int | None:
    """Return the budget for the race itself, or refuse one that is too small."""
    if spec.search.budget is None:
        return None
    full = counts[-1]
    reserved = full * spec.search.confirm
    if spec.search.budget < (needed := (cells - 1) * counts[0] + full + reserved):
        raise BadInput(
            f"--budget {spec.search.budget} is too small. {cells:,} cells of {counts[0]:,} "
            f"samples, with {full:,} for the winner{' on each seed' * spec.search.confirm}, need "
            f"{needed}. Raise it, or try fewer cells."
        )
    return spec.search.budget - reserved


def _confirm(winner: Entrant, entrants: Entrants) -> Entrant:
    """Score the winner on noise that had no part in choosing it."""
    assert winner.samples.generator
    seed = (winner.samples.generator.seed + 1) % 2**64
    again = Entrant(f"{winner.title}, seed {seed}", with_seed(winner.samples, seed), winner.label)
    replace(entrants, cells=[again]).measure([0], entrants.full)
    return again


def _listed(
    planned: Sequence[PlannedCell], by_set: dict[str, Entrant], scored: dict[str, Cell]
) -> Iterator[Cell]:
    """Yield every planned cell, given the entrant and the outcome of each distinct set."""
    for each in planned:
        if isinstance(each.samples, BadInput):
            yield Cell(each.checkpoint, each.options, None, 0, {}, "failed", str(each.samples))
            continue
        entrant, cell = by_set[each.samples.id], _at(each, scored[each.samples.id])
        if entrant.samples is not each.samples and not entrant.error:  # such as latest.pt
            outcome = "within tolerance" if cell.outcome == "best" else cell.outcome
            cell = replace(cell, outcome=outcome, message=f"The same as {entrant.title}.")
        yield cell


def _cell(
    entrant: Entrant, outcome: Outcome, paired: tuple[float, float] | None, full: int
) -> Cell:
    """Describe how an entrant fared. `paired` is from `Race.beside`, and `_at` adds the setting."""
    result = entrant.result
    count, metrics = (result.samples.count or 0, result.metrics) if result else (0, {})
    if entrant.error:
        return Cell(None, {}, entrant.job, count, metrics, "failed", str(entrant.error))
    score = at_full_count(metrics)
    if paired:
        score = MetricValue(*paired, interval(*paired, 0.0), {"forecast_samples": full})
    return Cell(None, {}, entrant.job, count, metrics, outcome, score=score)


def _at(setting: Cell | PlannedCell, cell: Cell) -> Cell:
    return replace(cell, checkpoint=setting.checkpoint, options=setting.options)


def _notes(
    cells: Sequence[Cell], best: Cell, settings: Settings, counts: Sequence[int], spec: SweepSpec
) -> Iterator[str]:
    outcomes = [cell.outcome for cell in cells]
    yield from settings.edges(best.checkpoint, best.options)
    if failed := outcomes.count("failed"):
        yield f"{failed:,} of the {len(cells):,} cells failed, and were left out."
    if cut := outcomes.count("over budget"):
        yield (
            f"The budget stopped {cut:,} of the cells while they could still have won. "
            "To settle it, run the sweep again with a larger one."
        )
    if len(counts) == 1 and not spec.search.exhaustive:
        yield f"{counts[0]:,} samples leave no room for a forecast, so no cell was dropped."


def _all_failed(errors: Sequence[FidfleetError]) -> FidfleetError:
    kind = BadInput if errors[0].exit_status == BadInput.exit_status else JobFailed
    return kind(f"No cell of the sweep could be scored. The first: {errors[0]}")
