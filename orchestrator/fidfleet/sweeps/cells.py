"""Lists the cells of a sweep, and plans the samples of each."""

import glob
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from fidfleet.config.specs import GeneratorSpec
from fidfleet.config.sweeps import SweepSpec
from fidfleet.plan.checkpoints import find_checkpoints
from fidfleet.plan.generated import plan_generator, with_checkpoint
from fidfleet.plan.stager import InputStager
from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.sets import ImageSet

MAX_CELLS = 2000


@dataclass(frozen=True)
class PlannedCell:
    """One combination of a checkpoint and options, with its samples or why it has none."""

    checkpoint: str | None
    options: dict[str, Any]
    samples: ImageSet | BadInput


def plan_cells(spec: SweepSpec, stager: InputStager) -> list[PlannedCell]:
    """Plan every cell at the full count. The checkpoint varies slowest, and then the first grid."""
    shared, grid = spec.score.samples, spec.search.grid
    assert isinstance(shared, GeneratorSpec)
    if clash := sorted(grid.keys() & shared.model.options.keys()):
        raise BadInput(f"{clash[0]} is both an --option and a --grid. Leave one out.")
    checkpoints = list(dict.fromkeys(_checkpoints(spec.search.checkpoint))) or [None]
    if (size := len(checkpoints) * math.prod(map(len, grid.values()))) > MAX_CELLS:
        raise BadInput(
            f"This sweep has {size:,} cells, and the limit is {MAX_CELLS:,}. Start with a coarser "
            "grid, and then refine it around the best cell."
        )
    templates: list[tuple[dict[str, Any], ImageSet | BadInput]] = []
    for values in product(*grid.values()):
        options = shared.model.options | dict(zip(grid, values, strict=True))
        one = replace(shared, model=replace(shared.model, options=options))
        try:
            templates.append((options, plan_generator(one, spec.score.run.shard_size, stager)))
        except BadInput as error:
            templates.append((options, error))
    cells = []
    for checkpoint, (options, samples) in product(checkpoints, templates):
        try:
            if isinstance(samples, ImageSet):
                samples = with_checkpoint(samples, checkpoint, stager)
        except BadInput as error:
            samples = error
        cells.append(PlannedCell(checkpoint, options, samples))
    return cells


def _checkpoints(locations: tuple[str, ...]) -> Iterator[str | None]:
    for location in locations:
        if not glob.has_magic(location) or os.path.exists(os.path.expanduser(location)):
            yield location
        elif "**" in location:
            raise BadInput(f"--checkpoint {location} cannot have **. Write one * for each folder.")
        elif found := find_checkpoints(location, marker=None):
            yield from (each.location for each in found)
        else:
            raise BadInput(f"Nothing matches --checkpoint {location}. Check the pattern.")
