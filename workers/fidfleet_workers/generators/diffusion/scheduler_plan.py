"""Settles a request's scheduler from the pipeline's, the checkpoint's, the asset and the option."""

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
    config: Config | None = None  # None where there is no schedule, and the default is assumed
    replaces: bool = False  # whether `config` takes the place of the pipeline's own
    choice: SchedulerChoice | None = None  # None leaves the pipeline's scheduler as it is


def plan_scheduler(
    index: Mapping[str, Any],
    parts: Mapping[str, Part],
    own: Part | None,
    asset: Folder | None,
    wanted: str | None,
) -> SchedulerPlan:
    """`own` is the scheduler of a checkpoint that is not a whole pipeline."""
    declared, pipeline = declared_components(index), index["_class_name"]
    if "scheduler" not in declared:
        if wanted or asset is not None:
            raise BadInput(f"{pipeline} has no scheduler. Leave out the scheduler and schedule.")
        return SchedulerPlan()
    config: Config | None = None
    if "scheduler" in parts:
        config = parts["scheduler"].config | {"_class_name": declared["scheduler"][1]}
    if own:
        # A checkpoint that brings its own denoiser knows best how that was trained.
        retrained = any(
            parts[component].source is own.source for component in DENOISERS if component in parts
        )
        if config and (not retrained or schedules.family(config) == schedules.FLOW):
            schedules.check_same_family(
                own.config, config, f"The scheduler of {own.source.label()}"
            )
        config = own.config
    if asset is not None:
        given = read_schedule(asset)
        if config:
            schedules.check_same_family(given, config, "--asset schedule")
        config = given
    # With no schedule at all, the option is the only word on what kind of model this is.
    assumed = {"_class_name": wanted or "ddpm"} if config is None else config
    choice = schedules.choose(assumed, wanted)
    schedules.check_pipeline(pipeline, "unet" in declared, assumed, choice)
    replaces = own is not None or asset is not None
    return SchedulerPlan(config, replaces, choice if replaces or wanted else None)


def read_schedule(asset: Folder) -> Config:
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
