"""What a request will load, worked out from file names and JSON files alone."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fidfleet_storage.errors import BadInput, unknown
from fidfleet_workers.generators.diffusion import guards, placement, schedules
from fidfleet_workers.generators.diffusion.folders import INDEX, Folder, Source, first_few
from fidfleet_workers.generators.diffusion.layout import OTHER_FORMAT, Layout, Lora, survey
from fidfleet_workers.generators.diffusion.parts import Part
from fidfleet_workers.generators.diffusion.scheduling import Scheduling, plan_scheduling
from fidfleet_workers.generators.diffusion.slots import check_fits, slots_of

_PLAIN_UNET = {
    "_class_name": "DDPMPipeline",
    "unet": ["diffusers", "UNet2DModel"],
    "scheduler": ["diffusers", schedules.ALIASES["ddpm"]],
}


@dataclass(frozen=True)
class Recipe:
    index: Mapping[str, Any]  # the model_index.json in force
    parts: Mapping[str, Part]  # what the pipeline is built from, by slot
    loras: tuple[Lora, ...]
    scheduling: Scheduling
    layouts: tuple[Layout, ...]

    @property
    def notes(self) -> tuple[str, ...]:
        """Which LoRAs are applied, and how many files of each input are left out, and why."""
        notes = [f"A LoRA was applied: {lora.source.label(lora.file)}." for lora in self.loras]
        for layout in self.layouts:
            by_reason = defaultdict(list)
            for name, reason in sorted(layout.left_out.items()):
                by_reason[reason].append(name)
            counts = [
                f"{len(names)} {why} ({first_few(names)})" for why, names in by_reason.items()
            ]
            if counts:
                notes.append(f"Files of {layout.source.label()} left out: {'; '.join(counts)}.")
        return tuple(notes)


def make_recipe(
    checkpoint: Folder, assets: Mapping[str, Folder], options: Mapping[str, Any]
) -> Recipe:
    """Raises BadInput unless every file and option is used or known to be harmless."""
    own = survey(Source("checkpoint", checkpoint))
    base = survey(Source("base", assets["base"])) if "base" in assets else None
    index = _index(own, base)
    guards.check_index(index)
    slots = slots_of(index)
    offered = placement.candidates(own, slots, base)
    inherited = placement.candidates(base, slots_of(base.index or {}), None) if base else {}
    if not (offered or own.loras):
        raise _nothing_to_load()

    keys = str(options["key"]).split(",") if options.get("key") else []
    parts = {slot: placement.pick(own, twins, keys) for slot, twins in offered.items()}
    # A scheduler that comes without a pipeline is put in afterwards, as --asset schedule is.
    own_scheduler = parts.pop("scheduler", None) if own.index is None else None
    if base:
        for slot, twins in inherited.items():
            if slot in slots and slot not in parts:
                parts[slot] = placement.pick(base, twins, keys)
                continue
            for part in twins:
                base.leave_out(part, placement.REPLACED)
            if own.index is None:
                check_fits(parts[slot], slot, slots[slot][1], twins[0])
    if missing := slots.keys() - parts.keys() - ({"scheduler"} if index is _PLAIN_UNET else set()):
        raise BadInput(
            f"{INDEX} names {first_few(missing)}, which no folder holds. Save or download the "
            "pipeline again, or give the rest with --asset base=PIPELINE."
        )
    chosen = [part.subfolder or "." for part in parts.values() if part.kind == "model"]
    if stray := sorted(set(keys) - set(chosen)):
        found = [*offered.values(), *inherited.values()]
        names = {part.subfolder for twins in found for part in twins if part.kind == "model"}
        usable = {name or "." for name in names} - set(stray)
        raise unknown("key of the checkpoint", stray[0], usable)

    layouts = [each for each in (base, own, _lora_asset(assets)) if each]
    _account_for_variants(parts, layouts, options.get("variant"))
    loras = tuple(lora for layout in layouts for lora in placement.loras(layout, parts, slots))
    if options.get("lora_scale") is not None and not loras:
        raise BadInput("There is no LoRA to scale. Leave out --option lora_scale, or give one.")
    scheduling = plan_scheduling(
        index, parts, own_scheduler, assets.get("schedule"), options.get("scheduler")
    )
    return Recipe(index, parts, loras, scheduling, tuple(layouts))


def _index(own: Layout, base: Layout | None) -> Mapping[str, Any]:
    if base and base.index is None:
        raise BadInput(f"--asset base has no {INDEX}. Give a whole pipeline's folder or hub name.")
    if own.index is not None:
        return own.index
    if base and base.index is not None:
        return base.index
    if not (own.parts or own.loras):
        raise _nothing_to_load()
    if not any(_is_plain_unet(part) for part in own.parts):
        raise BadInput(
            "--checkpoint holds only a part of a larger pipeline, or a LoRA. Give the rest with "
            "--asset base=PIPELINE. Convert a whole model in a single file first, with diffusers' "
            "from_single_file and save_pretrained."
        )
    return _PLAIN_UNET


def _is_plain_unet(part: Part) -> bool:
    return (
        part.kind == "model"
        and part.subfolder in ("", "unet", "unet_ema")
        and part.class_name in (None, "UNet2DModel")
        and "cross_attention_dim" not in part.config
    )


def _nothing_to_load() -> BadInput:
    return BadInput(
        "--checkpoint holds no component of a pipeline, and no LoRA. Give the folder that "
        "save_pretrained wrote, or a checkpoint folder of a diffusers training script."
    )


def _lora_asset(assets: Mapping[str, Folder]) -> Layout | None:
    if "lora" not in assets:
        return None
    layout = survey(Source("lora", assets["lora"]))
    if layout.parts or not layout.loras:
        raise BadInput(
            "--asset lora must hold a LoRA and no other component. Give its file, or the folder "
            "that save_lora_weights or peft wrote."
        )
    return layout


def _account_for_variants(
    parts: Mapping[str, Part], layouts: list[Layout], variant: str | None
) -> None:
    found = set()
    for part in parts.values():
        guards.check_part(part)
        reading = part.reading(variant)
        found.add(reading.variant)
        layout = next(layout for layout in layouts if layout.source is part.source)
        unread = set(part.files) - set(reading.files)
        layout.left_out |= dict.fromkeys(map(part.path, unread), OTHER_FORMAT)
    if variant and variant not in found:
        raise BadInput(f"No weights are of the variant {variant}. Leave out --option variant.")
