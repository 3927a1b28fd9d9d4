"""Decides a request's scheduler from its pipeline, checkpoint, schedule asset and option."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fidfleet_storage.errors import BadInput
from fidfleet_workers.generators.diffusion import schedules
from fidfleet_workers.generators.diffusion.folders import Folder, Source
from fidfleet_workers.generators.diffusion.model_index import DENOISERS, declared_components
from fidfleet_workers.generators.diffusion.parts import CONFIGS, Part
from fidfleet_workers.generators.diffusion.schedules import Config, SchedulerChoice


@dataclass(frozen=True)
class SchedulerPlan:
    """How to set up a pipeline's scheduler.

    Attributes:
        config: The scheduler configuration; None if there is none, so the default is assumed.
        replaces: Whether `config` replaces the pipeline's own configuration.
        choice: The scheduler to build; None leaves the pipeline's scheduler unchanged.
    """

    config: Config | None = None
    replaces: bool = False
    choice: SchedulerChoice | None = None


def plan_scheduler(
    index: Mapping[str, Any],
    parts: Mapping[str, Part],
    own: Part | None,
    asset: Folder | None,
    wanted: str | None,
) -> SchedulerPlan:
    """Choose the scheduler's configuration and class, or raise BadInput for an unsuitable one.

    The configuration comes from `asset`, else from `own`, else from the pipeline.

    Args:
        index: The pipeline's model_index.json.
        parts: The part to load for each component.
        own: The scheduler of a checkpoint that is not a whole pipeline.
        asset: The value of `--asset schedule`.
        wanted: The value of `--option scheduler`.
    """
    declared, pipeline = declared_components(index), index["_class_name"]
    if "scheduler" not in declared:
        if wanted or asset is not None:
            raise BadInput(f"{pipeline} has no scheduler. Leave out the scheduler and schedule.")
        return SchedulerPlan()
    config: Config | None = None
    if "scheduler" in parts:
        config = parts["scheduler"].config | {"_class_name": declared["scheduler"][1]}
    if own:
        # A checkpoint's own denoiser may have been retrained for another scheduler family.
        retrained = any(parts[name].source is own.source for name in DENOISERS if name in parts)
        if config and (not retrained or schedules.family(config) == schedules.FLOW):
            label = f"The scheduler of {own.source.label()}"
            schedules.check_same_family(own.config, config, label)
        config = own.config
    if asset is not None:
        given = read_schedule(asset)
        if config:
            schedules.check_same_family(given, config, "--asset schedule")
        config = given
    # Without any schedule, only --option scheduler indicates what kind of model this is.
    assumed = {"_class_name": wanted or "ddpm"} if config is None else config
    choice = schedules.choose(assumed, wanted)
    schedules.check_pipeline(pipeline, "unet" in declared, assumed, choice)
    replaces = own is not None or asset is not None
    return SchedulerPlan(config, replaces, choice if replaces or wanted else None)


def read_schedule(asset: Folder) -> Config:
    """Read `--asset schedule`, which must be a single scheduler configuration file."""
    names = list(asset.names)
    if names not in ([""], [CONFIGS["scheduler"]]):
        raise BadInput(f"--asset schedule is a folder. Give the {CONFIGS['scheduler']} itself.")
    config = Source("schedule", asset).json(names[0])
    if not schedules.class_of(config).endswith("Scheduler"):
        raise BadInput(
            f"--asset schedule describes a {schedules.class_of(config)}, which is no scheduler. "
            f"Give a {CONFIGS['scheduler']}."
        )
    return config
