"""Creates a board."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from fidfleet.config.specs import FileSpec, MeasureSpec, SamplingSpec
from fidfleet.leaderboard.board import Board
from fidfleet.metrics.registry import find_metrics, revisions_of
from fidfleet.plan.files import planned
from fidfleet.plan.generated import attach_prompts
from fidfleet.plan.job import pin_protocols
from fidfleet.plan.reference import list_reference
from fidfleet.plan.requirements import check_count, check_reference
from fidfleet.plan.stager import InputStager
from fidfleet_storage.errors import BadInput, unknown
from fidfleet_storage.records.boards import Rules
from fidfleet_workers.generators.registry import BUILT_IN
from fidfleet_workers.sources.preparation import parse_preparation


@dataclass(frozen=True)
class EntryLimits:
    """What a board accepts.

    Attributes:
        resolution: The size of every image, such as "256" or "512x384". None accepts any size.
        generators: Those that an entry may give weights for. Empty means the built-in ones.
        copy_limit: The share of near-copies of reference images above which an entry is flagged.
    """

    resolution: str | None
    generators: Sequence[str]
    copy_limit: float


def create_board(
    name: str,
    sampling: SamplingSpec,
    reference: FileSpec,
    measure: MeasureSpec,
    limits: EntryLimits,
    stager: InputStager,
) -> Board:
    """Store a new board's rules, and copy its reference and prompts into the store.

    `sampling`, `reference` and `measure` are the parts of a score that all its entries share.
    """
    Board.check_new(stager.store, name)
    protocol, *others = pin_protocols(measure, stager)
    if others:
        raise BadInput("A board ranks by one protocol. Give --protocol one name.")
    for generator in limits.generators:
        if generator not in BUILT_IN and ":" not in generator:
            raise unknown("generator", generator, [*BUILT_IN, "MODULE:FUNCTION"])
    size = _parse_resolution(limits.resolution, sampling.prepare)
    metrics = find_metrics([*measure.metrics, "copies"])
    images = planned(list_reference(reference, measure, protocol, stager))
    check_reference(metrics, [protocol], images)
    check_count(metrics, "an entry", sampling.n)
    prompts, _ = attach_prompts(sampling, stager)
    stager.copy_from_s3(images)
    stager.stage()
    rules = Rules(
        name=name,
        reference=images,
        protocol=protocol,
        n=sampling.n,
        seed=sampling.seed,
        metrics=tuple(metric.name for metric in metrics),
        resolution=size,
        prepare=sampling.prepare,
        classes=sampling.classes,
        labels=(sampling.labels or "balanced") if sampling.classes else None,
        prompts=prompts,
        generators=tuple(limits.generators or BUILT_IN),
        copy_limit=limits.copy_limit,
        shard_size=stager.workspace.settings.shard_size,
        revisions=revisions_of(metrics),
    )
    return Board.create(stager.store, rules)


def _parse_resolution(text: str | None, prepare: str | None) -> str | None:
    prepared = "{0}x{0}".format(parse_preparation(prepare).size) if prepare else None
    if text is None:
        return prepared
    found = re.fullmatch(r"([1-9]\d*)(?:[x×]([1-9]\d*))?", text.strip().lower())
    if not found:
        raise BadInput(f"--resolution {text!r} must be a size such as 256 or 512x384.")
    size = f"{found[1]}x{found[2] or found[1]}"
    if prepared not in (None, size):
        raise BadInput(f"--prepare {prepare} makes every entry {prepared}. Leave --resolution out.")
    return size
