"""Builds the pipeline that a `LoadPlan` describes."""

import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch

from fidfleet_storage.errors import BadInput, WorkerUnusable, unknown
from fidfleet_workers.generators.diffusion import components, schedules
from fidfleet_workers.generators.diffusion.folders import INDEX, first_few
from fidfleet_workers.generators.diffusion.layout import unknown_weights_error
from fidfleet_workers.generators.diffusion.load_plan import LoadPlan
from fidfleet_workers.generators.diffusion.model_index import DISABLED, declared_components
from fidfleet_workers.generators.diffusion.scheduler_plan import SchedulerPlan

# Layer names of models in their authors' layouts, which is what single-file copies hold.
_ORIGINAL_LAYOUT = re.compile(rb"model\.diffusion_model\.|first_stage_model\.|double_blocks\.")
_LORA_LAYOUT = re.compile(rb"lora[._](A|B|up|down)")
_HEADER_BYTES = 4 << 20  # both safetensors and torch files start with their tensors' names


def assemble(
    plan: LoadPlan, roots: Mapping[str, Path], dtype: torch.dtype, variant: str | None
) -> tuple[Any, list[str]]:
    """Build the pipeline on the CPU with its own scheduler and no LoRAs. Return it with notes.

    `roots` maps each input's role, such as "checkpoint" or "base", to its local path. `variant` is
    the preferred variant of the weights, such as "fp16".

    DiffusionPipeline.from_pretrained is not used: it cannot report missing tensors, and it
    downloads further pipelines that a README names.
    """
    _check_copies(plan, roots)
    pipeline_class = _pipeline_class(plan.index["_class_name"])
    declared = declared_components(plan.index)
    for entry in declared.values():
        components.component_class(*entry)  # refuse before any large file is read
    accepted = dict(inspect.signature(pipeline_class).parameters)
    if extra := declared.keys() - accepted.keys():
        raise BadInput(
            f"{pipeline_class.__name__} has no place for {first_few(extra)}, which {INDEX} names. "
            "Save the pipeline again with the class that uses it."
        )
    arguments = {name: None for name, each in accepted.items() if each.default is each.empty}
    # Besides components, the index holds settings such as force_zeros_for_empty_prompt.
    given = {name: value for name, value in plan.index.items() if value != [None, None]}
    fixed = dict.fromkeys(DISABLED) | dict(requires_safety_checker=False, add_watermarker=False)
    settings: dict[str, Any] = arguments | given | fixed
    notes = []
    for name, part in plan.parts.items():
        root = roots[part.source.role]
        settings[name], more = components.load_component(part, root, declared[name], dtype, variant)
        notes += more
    if "scheduler" in declared and "scheduler" not in plan.parts:
        settings["scheduler"] = diffusers.DDPMScheduler()
    pipeline = pipeline_class(**{name: settings[name] for name in accepted if name in settings})
    return pipeline, notes


def _check_copies(plan: LoadPlan, roots: Mapping[str, Path]) -> None:
    """Confirm from its header that each presumed single-file copy is a model and not a LoRA."""
    for layout in plan.layouts:
        for name in layout.presumed_copies:
            with (roots[layout.source.role] / name).open("rb") as file:
                header = file.read(_HEADER_BYTES)
            if _LORA_LAYOUT.search(header) or not _ORIGINAL_LAYOUT.search(header):
                raise unknown_weights_error(layout.source, [name])


def _pipeline_class(name: str) -> Any:
    found = getattr(diffusers, name, None)
    if not (isinstance(found, type) and issubclass(found, diffusers.DiffusionPipeline)):
        raise WorkerUnusable(
            f"This machine's diffusers has no pipeline {name}. Upgrade it, or load the model in a "
            "generator function and pass --generator MODULE:FUNCTION."
        )
    return found


def set_scheduler(pipeline: Any, plan: SchedulerPlan) -> list[str]:
    """Replace the pipeline's scheduler as planned, and return notes on ignored settings."""
    if (choice := plan.choice) is None:
        return []
    config = dict(plan.config or {}) if plan.replaces else pipeline.scheduler.config
    known = _parameters_of(choice.class_name) | _parameters_of(schedules.class_of(config))
    with components.reported_as_load_error(f"The scheduler {choice.class_name}"):
        scheduler_class = getattr(diffusers, choice.class_name)
        pipeline.scheduler = scheduler_class.from_config(config, **choice.changes)
    unused = {key for key in config if key[:1] != "_"} - known
    if not (plan.replaces and unused):
        return []
    return [f"Settings of the schedule left out: {len(unused)} unknown ({first_few(unused)})."]


def _parameters_of(class_name: str) -> set[str]:
    """Return the names of the settings that a scheduler class accepts."""
    if class_name not in dir(diffusers):
        raise unknown("scheduler (or class name in diffusers)", class_name, schedules.ALIASES)
    return set(inspect.signature(getattr(diffusers, class_name).__init__).parameters)
