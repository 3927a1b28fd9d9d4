"""Plans what a request will load, using only file names and JSON files."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fidfleet_storage.errors import BadInput, unknown
from fidfleet_workers.generators.diffusion import schedules, security
from fidfleet_workers.generators.diffusion.folders import INDEX, Folder, Source, first_few
from fidfleet_workers.generators.diffusion.layout import OTHER_FORMAT, Layout, Lora, classify_files
from fidfleet_workers.generators.diffusion.model_index import check_fits, declared_components
from fidfleet_workers.generators.diffusion.parts import Part
from fidfleet_workers.generators.diffusion.scheduler_plan import SchedulerPlan, plan_scheduler
from fidfleet_workers.generators.diffusion.selection import candidates, checked_loras, pick_by_key

_PLAIN_UNET = {
    "_class_name": "DDPMPipeline",
    "unet": ["diffusers", "UNet2DModel"],
    "scheduler": ["diffusers", schedules.ALIASES["ddpm"]],
}


@dataclass(frozen=True)
class LoadPlan:
    """Everything that is loaded to build one pipeline.

    Attributes:
        index: The model_index.json to follow.
        parts: The part to load for each component, by the component's name.
        loras: The LoRAs to apply.
        scheduler: How to set up the scheduler.
        layouts: The classified files of the base, the checkpoint and the LoRA asset.
    """

    index: Mapping[str, Any]
    parts: Mapping[str, Part]
    loras: tuple[Lora, ...]
    scheduler: SchedulerPlan
    layouts: tuple[Layout, ...]

    @property
    def notes(self) -> tuple[str, ...]:
        """Notes for the result: the LoRAs applied, and each input's unused files by reason."""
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


def make_load_plan(
    checkpoint: Folder, assets: Mapping[str, Folder], options: Mapping[str, Any]
) -> LoadPlan:
    """Decide which files of the checkpoint and its assets make up the pipeline.

    `assets` and `options` hold the request's `--asset` and `--option` values by name. Raises
    BadInput unless every file and option is used or known to be harmless.
    """
    own = classify_files(Source("checkpoint", checkpoint))
    base = classify_files(Source("base", assets["base"])) if "base" in assets else None
    index = _index(own, base)
    security.check_index(index)
    declared = declared_components(index)
    own_parts = candidates(own, declared, base)
    base_parts = candidates(base, declared_components(base.index or {}), None) if base else {}
    if not (own_parts or own.loras):
        raise BadInput(
            "--checkpoint holds no component of a pipeline, and no LoRA. Give the folder that "
            "save_pretrained wrote, or a checkpoint folder of a diffusers training script."
        )

    keys = str(options["key"]).split(",") if options.get("key") else []
    parts = {name: pick_by_key(own, group, keys) for name, group in own_parts.items()}
    # A scheduler saved without a pipeline is set once the pipeline is built, like --asset schedule.
    own_scheduler = parts.pop("scheduler", None) if own.index is None else None
    if base:
        for component, group in base_parts.items():
            if component in declared and component not in parts:
                parts[component] = pick_by_key(base, group, keys)
                continue
            base.leave_out(group, "replaced")
            if own.index is None:
                check_fits(parts[component], component, declared[component][1], group[0])
    optional = {"scheduler"} if index is _PLAIN_UNET else set()
    if missing := declared.keys() - parts.keys() - optional:
        raise BadInput(
            f"{INDEX} names {first_few(missing)}, which no folder holds. Save or download the "
            "pipeline again, or give the rest with --asset base=PIPELINE."
        )
    chosen = [part.subfolder or "." for part in parts.values() if part.kind == "model"]
    if unused_keys := sorted(set(keys) - set(chosen)):
        found = [*own_parts.values(), *base_parts.values()]
        names = {part.subfolder for group in found for part in group if part.kind == "model"}
        usable = {name or "." for name in names} - set(unused_keys)
        raise unknown("key of the checkpoint", unused_keys[0], usable)

    layouts = [each for each in (base, own, _lora_asset(assets)) if each]
    _check_parts_and_variant(parts, layouts, options.get("variant"))
    loras = tuple(lora for layout in layouts for lora in checked_loras(layout, parts, declared))
    if options.get("lora_scale") is not None and not loras:
        raise BadInput("There is no LoRA to scale. Leave out --option lora_scale, or give one.")
    scheduler = plan_scheduler(
        index, parts, own_scheduler, assets.get("schedule"), options.get("scheduler")
    )
    return LoadPlan(index, parts, loras, scheduler, tuple(layouts))


def _index(own: Layout, base: Layout | None) -> Mapping[str, Any]:
    """Choose the model_index.json: the checkpoint's, else the base's, else a plain UNet's."""
    if base and base.index is None:
        raise BadInput(f"--asset base has no {INDEX}. Give a whole pipeline's folder or hub name.")
    if own.index is not None:
        return own.index
    if base and base.index is not None:
        return base.index
    if (own.parts or own.loras) and not any(_is_plain_unet(part) for part in own.parts):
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


def _lora_asset(assets: Mapping[str, Folder]) -> Layout | None:
    if "lora" not in assets:
        return None
    layout = classify_files(Source("lora", assets["lora"]))
    if layout.parts or not layout.loras:
        raise BadInput(
            "--asset lora must hold a LoRA and no other component. Give its file, or the folder "
            "that save_lora_weights or peft wrote."
        )
    return layout


def _check_parts_and_variant(
    parts: Mapping[str, Part], layouts: list[Layout], variant: str | None
) -> None:
    """Run each part's security check, record its unused files, and refuse an unused variant."""
    found = set()
    for part in parts.values():
        security.check_part(part)
        selected = part.select_files(variant)
        found.add(selected.variant)
        layout = next(layout for layout in layouts if layout.source is part.source)
        unread = set(part.files) - set(selected.files)
        layout.left_out |= dict.fromkeys(map(part.path, unread), OTHER_FORMAT)
    if variant and variant not in found:
        raise BadInput(f"No weights are of the variant {variant}. Leave out --option variant.")
