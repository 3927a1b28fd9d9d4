"""Identifies requests whose stored results may be wrong, because the legacy loader made them.

The legacy loader took only the UNet and `scheduler/` from a checkpoint, took everything else from
the base, and built whichever scheduler was named. Its wrong results may still be in a store, and
must be distinguished from correct ones.
"""

from collections.abc import Mapping
from typing import Any

from fidfleet_storage.errors import BadInput
from fidfleet_workers.generators.diffusion import schedules
from fidfleet_workers.generators.diffusion.folders import INDEX, Folder, Source
from fidfleet_workers.generators.diffusion.layout import Lora
from fidfleet_workers.generators.diffusion.load_plan import LoadPlan, make_load_plan
from fidfleet_workers.generators.diffusion.model_index import declared_components

_OPTIONS = {"steps", "scheduler", "guidance", "dtype", "variant", "key", "height", "width"}
_ASSETS = {"base", "schedule"}
_SCHEDULE = "scheduler/scheduler_config.json"
_DEFAULT_SCHEDULE = {
    "_class_name": "DDPMScheduler",
    "num_train_timesteps": 1000,
    "beta_start": 0.0001,
    "beta_end": 0.02,
    "beta_schedule": "linear",
    "variance_type": "fixed_small",
    "clip_sample": True,
    "clip_sample_range": 1.0,
    "prediction_type": "epsilon",
    "thresholding": False,
    "dynamic_thresholding_ratio": 0.995,
    "sample_max_value": 1.0,
    "timestep_spacing": "leading",
    "steps_offset": 0,
    "rescale_betas_zero_snr": False,
}


def correction(
    checkpoint: Folder | None, assets: Mapping[str, Folder], options: Mapping[str, Any]
) -> str | None:
    """Describe what the legacy loader got wrong for this request.

    Returns None if it gave the same pixels as the current loader, or refused the request. `assets`
    and `options` hold the request's `--asset` and `--option` values by name.

    Weights are not read, so an ignored part counts as an error even if it equals the base's. A
    request that failed inside diffusers has no stored result, and may get either answer.
    """
    try:
        if checkpoint is None or _was_refused(checkpoint, assets, options):
            return None
    except BadInput:  # invalid JSON, which the legacy loader could not read either
        return None
    try:
        plan = make_load_plan(checkpoint, assets, options)
    except BadInput as error:
        cause = str(error).split(". ")[0].rstrip(".")
        return f"It was scored, but should have been refused: {cause}."
    return (
        _ignored_parts(plan, assets)
        or _ignored_schedule(plan, checkpoint, assets, options.get("scheduler"))
        or _wrong_sampler(plan, options)
    )


def _was_refused(
    checkpoint: Folder, assets: Mapping[str, Folder], options: Mapping[str, Any]
) -> bool:
    """Check whether the legacy loader refused this request, and so stored no result."""
    if options.keys() - _OPTIONS or assets.keys() - _ASSETS:
        return True
    source, names, key = Source("checkpoint", checkpoint), checkpoint.names, options.get("key")
    base, schedule = assets.get("base"), assets.get("schedule")
    if base is not None and INDEX not in base.names:
        return True
    if schedule is not None and list(schedule.names) != [""]:
        return True
    if source.on_hub and INDEX not in names:
        return True
    # From the hub, the legacy loader fetched only what model_index.json names.
    visible = ("unet",) if source.on_hub else ("unet", "unet_ema")
    unets = [name for name in visible if f"{name}/config.json" in names]
    if not unets and any(name.startswith("diffusion_pytorch_model") for name in names):
        unets = ["."]
    if len(unets) > 1 if key is None else key not in unets:
        return True
    if INDEX in names and base is None:
        source.json(INDEX)
        return False
    config = f"{key or unets[0]}/config.json".removeprefix("./") if unets else None
    if config is None or config not in names:
        return True
    return base is None and "cross_attention_dim" in source.json(config)


def _ignored_parts(plan: LoadPlan, assets: Mapping[str, Folder]) -> str | None:
    """Describe a LoRA, component or pipeline setting that the legacy loader ignored, if any."""
    if not all(_was_applied(lora, plan, assets) for lora in plan.loras):
        return "The LoRA was ignored."
    if "base" not in assets:
        return None
    own = [component for component, part in plan.parts.items() if part.source.role == "checkpoint"]
    if ignored := sorted(set(own) - {"unet", "scheduler"}):
        return f"The checkpoint's {', '.join(ignored)} was ignored in favour of the base's."
    base = Source("base", assets["base"]).json(INDEX)
    plain = all(set(declared_components(i)) == {"unet", "scheduler"} for i in (base, plan.index))
    if not plain and _without_metadata(base) != _without_metadata(plan.index):
        return f"The checkpoint's {INDEX} was ignored in favour of the base's."
    if "scheduler" in own and _pipeline_changes_scheduler(plan):
        return "The checkpoint's scheduler was not set up as its own pipeline sets it up."
    return None


def _pipeline_changes_scheduler(plan: LoadPlan) -> bool:
    """Check whether the pipeline would alter the scheduler that its file describes.

    Given a base, the legacy loader built the scheduler from that file alone and set it after
    building the pipeline, which skipped such changes.
    """
    pipeline, config = plan.index["_class_name"], plan.parts["scheduler"].config
    classes = {schedules.class_of(config), declared_components(plan.index)["scheduler"][1]}
    if pipeline in ("DDIMPipeline", "PNDMPipeline"):
        classes.add(pipeline.replace("Pipeline", "Scheduler"))
    outdated = config.get("steps_offset") != 1 or bool(config.get("clip_sample"))
    return len(classes) > 1 or (pipeline == "StableDiffusionPipeline" and outdated)


def _was_applied(lora: Lora, plan: LoadPlan, assets: Mapping[str, Folder]) -> bool:
    """Check whether a LoRA took effect under the legacy loader.

    That happened only for a peft adapter beside a text encoder's weights, which transformers
    applies by itself.
    """
    component = lora.subfolder
    return (
        lora.config is not None
        and declared_components(plan.index).get(component, ("", ""))[0] == "transformers"
        and plan.parts[component].source is lora.source
        and not lora.source.on_hub
        and (lora.source.role == "base" or "base" not in assets)
    )


def _ignored_schedule(
    plan: LoadPlan, checkpoint: Folder, assets: Mapping[str, Folder], wanted: str | None
) -> str | None:
    """Describe a scheduler_config.json that the legacy loader ignored, if that mattered.

    It overlooked one at the top of a folder, unless the folder was a whole pipeline.
    """
    names = checkpoint.names
    if "schedule" in assets or _SCHEDULE in names or "scheduler_config.json" not in names:
        return None
    if INDEX in names and "base" not in assets:
        return None
    own = _without_metadata(plan.scheduler.config or {})
    if (base := assets.get("base")) is not None:
        name = _SCHEDULE if _SCHEDULE in base.names else "scheduler_config.json"
        same = name in base.names and own == _without_metadata(Source("base", base).json(name))
    else:  # another sampler would have had defaults of its own
        same = not wanted and own == {key: _DEFAULT_SCHEDULE.get(key) for key in own}
    return None if same else "The checkpoint's scheduler_config.json was ignored."


def _wrong_sampler(plan: LoadPlan, options: Mapping[str, Any]) -> str | None:
    """Describe how the legacy loader misconfigured the scheduler or step count, if it did."""
    config, choice = plan.scheduler.config or {}, plan.scheduler.choice
    wanted = options.get("scheduler")
    named = schedules.ALIASES.get(wanted, wanted) if wanted else schedules.class_of(config)
    if choice and choice != schedules.SchedulerChoice(named):
        return f"The scheduler {wanted} was not set up for this {schedules.family(config)} model."
    # The legacy default was 50 steps. On the usual 40-step schedule that failed, storing nothing.
    if (
        schedules.family({"_class_name": named}) == schedules.CONSISTENCY
        and options.get("steps") is None
        and config.get("num_train_timesteps", 40) >= 50
    ):
        return "The consistency model took 50 steps in place of its pipeline's default of one."
    return None


def _without_metadata(config: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the private keys, such as version and path, that diffusers adds when it saves."""
    return {key: value for key, value in config.items() if key[:1] != "_" or key == "_class_name"}
