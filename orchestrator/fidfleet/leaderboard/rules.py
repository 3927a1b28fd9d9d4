"""Creates a board."""

import re
from collections.abc import Sequence

from fidfleet.config.specs import Request
from fidfleet.leaderboard.board import Board
from fidfleet.metrics.registry import check_possible, find_metrics
from fidfleet.plan.generated import attach_prompts
from fidfleet.plan.job import pin_protocols, reference_files
from fidfleet.plan.reference import plan_reference
from fidfleet.plan.stager import InputStager
from fidfleet_storage.errors import BadInput, unknown
from fidfleet_storage.records.boards import Rules
from fidfleet_storage.records.sets import ImageSet, Shard
from fidfleet_workers.generators.registry import BUILT_IN
from fidfleet_workers.sources.preparation import parse_preparation


def create_board(
    name: str,
    request: Request,
    resolution: str | None,
    generators: Sequence[str],
    copy_limit: float,
    stager: InputStager,
) -> Board:
    """`request` stands for any entry. The reference is copied into the store."""
    assert request.n
    store, settings = stager.workspace.retrying_store, stager.workspace.settings
    Board.check_new(store, name)
    protocol, *others = pin_protocols(stager)
    if others:
        raise BadInput("A board ranks by one protocol. Give --protocol one name.")
    for generator in generators:
        if generator not in BUILT_IN and ":" not in generator:
            raise unknown("generator", generator, [*BUILT_IN, "MODULE:FUNCTION"])
    size = _parse_resolution(resolution, request.prepare)
    metrics = find_metrics([*settings.metrics, "copies"])
    reference = plan_reference(
        reference_files(request), protocol, bool(request.protocol), True, stager
    )
    any_entry = ImageSet("", "an entry", "files", (Shard("", 0, request.n),))
    check_possible(metrics, [protocol], any_entry, reference)
    prompts, _ = attach_prompts(request, stager)
    stager.copy_from_s3(reference)
    stager.stage()
    rules = Rules(
        name=name,
        reference=reference,
        protocol=protocol,
        n=request.n,
        seed=request.seed,
        metrics=tuple(metric.name for metric in metrics),
        resolution=size,
        prepare=request.prepare,
        classes=request.classes,
        labels=(request.labels or "balanced") if request.classes else None,
        prompts=prompts,
        generators=tuple(generators or BUILT_IN),
        copy_limit=copy_limit,
        shard_size=settings.shard_size,
    )
    return Board.create(store, rules)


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
