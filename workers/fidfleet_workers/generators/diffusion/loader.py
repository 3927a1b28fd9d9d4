"""The entry point of `--generator diffusers` on a worker."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fidfleet_storage.errors import BadInput, WorkerUnusable
from fidfleet_workers.generators.batch import Sampler
from fidfleet_workers.generators.diffusion import hub
from fidfleet_workers.generators.diffusion.load_plan import make_load_plan
from fidfleet_workers.generators.diffusion.options import check_options

try:
    import diffusers
    import transformers
except ImportError:
    raise WorkerUnusable(hub.INSTALL_HINT) from None

from fidfleet_workers.generators.diffusion.assembly import assemble
from fidfleet_workers.generators.diffusion.samplers import PipelineSampler, UNetSampler

_ARGUMENTS = {"steps": "num_inference_steps", "guidance": "guidance_scale"}
_PIXART_BINNED_SIZES = (32, 64, 128, 256)


def load(
    checkpoint: Path,
    device: torch.device,
    steps: int | None = None,
    scheduler: str | None = None,
    guidance: float | None = None,
    dtype: str | None = None,
    variant: str | None = None,
    key: str | None = None,
    height: int | None = None,
    width: int | None = None,
    lora_scale: float | None = None,
    clean_caption: bool | None = None,
    base: Path | None = None,
    schedule: Path | None = None,
    lora: Path | None = None,
) -> Sampler:
    """Load a diffusers pipeline or plain UNet, and return its sampling function.

    An option that is None keeps its default. See docs/diffusers.md for the accepted values.

    Args:
        checkpoint: A pipeline, some of its components, or a LoRA.
        device: The device to sample on.
        steps: The number of denoising steps.
        scheduler: An alias such as "ddim", or the name of a scheduler class.
        guidance: The guidance scale.
        dtype: The name of the dtype to load the models in; float32 by default.
        variant: The variant of the weights, such as "fp16".
        key: Comma-separated subfolder names that choose between raw and EMA weights.
        height: The image height in pixels.
        width: The image width in pixels.
        lora_scale: The strength of every LoRA; 1 by default.
        clean_caption: Whether to turn on the pipeline's caption cleaning; off by default.
        base: A pipeline that supplies the components that the checkpoint lacks.
        schedule: A scheduler_config.json to use instead of the model's own.
        lora: A LoRA to apply to the checkpoint.
    """
    counts = dict(steps=steps, height=height, width=width)
    sampling: dict[str, Any] = dict(counts, guidance=guidance, clean_caption=clean_caption)
    loading = dict(
        scheduler=scheduler, dtype=dtype, variant=variant, key=key, lora_scale=lora_scale
    )
    check_options(sampling | loading)
    sampling |= {name: int(value) for name, value in counts.items() if value}  # JSON allows 50.0
    sampling = {name: value for name, value in sampling.items() if value is not None}

    paths = dict(checkpoint=checkpoint, base=base, schedule=schedule, lora=lora)
    roots = {role: path for role, path in paths.items() if path}
    folders = {role: hub.folder_at(path) for role, path in roots.items()}
    plan = make_load_plan(folders.pop("checkpoint"), folders, loading)

    diffusers.utils.logging.disable_progress_bar()
    transformers.utils.logging.disable_progress_bar()
    pipeline, notes = assemble(plan, roots, getattr(torch, dtype or "float32"), variant)
    notes += plan.notes
    if plan.loras:
        from fidfleet_workers.generators.diffusion.lora import apply_loras  # needs peft

        apply_loras(pipeline, plan.loras, roots, 1.0 if lora_scale is None else lora_scale)

    if set(pipeline.components) != {"unet", "scheduler"} or not hasattr(pipeline.scheduler, "step"):
        settings = _call_settings(pipeline, sampling)
        pipeline.set_progress_bar_config(disable=True)
        if "guidance" in sampling and _ignores_guidance(pipeline):
            notes.append("--option guidance has no effect, since this model has no guidance input.")
        return PipelineSampler(pipeline.to(device), settings, tuple(notes))
    if extra := sorted(sampling.keys() - {"steps"}):
        raise BadInput(f"A plain UNet takes no {' or '.join(extra)}. Leave out that --option.")
    if plan.scheduler.config is None:
        notes.append(
            f"{checkpoint.name} has no noise schedule, so diffusers' default was used (1,000 "
            "linear steps, predicting noise). Give another with "
            "--asset schedule=scheduler_config.json."
        )
    unet = pipeline.to(device).unet.eval()
    return UNetSampler(unet, pipeline.scheduler, sampling.get("steps"), tuple(notes))


def _call_settings(pipeline: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Translate sampling options into keyword arguments for calling the pipeline.

    Options that it does not declare are refused, because some pipelines silently ignore them.
    Caption cleaning is always set explicitly: by default, pipelines clean captions only on machines
    that have both ftfy and beautifulsoup4, so samples would depend on the worker.
    """
    accepted, class_name = inspect.signature(pipeline.__call__).parameters, type(pipeline).__name__
    if ignored := [name for name in options if _ARGUMENTS.get(name, name) not in accepted]:
        raise BadInput(f"{class_name} does not take {', '.join(ignored)}. Leave that option out.")
    settings = {_ARGUMENTS.get(name, name): value for name, value in options.items()}
    if "clean_caption" in accepted:
        settings.setdefault("clean_caption", False)
    can_clean = diffusers.utils.is_ftfy_available() and diffusers.utils.is_bs4_available()
    if settings.get("clean_caption") and not can_clean:
        raise WorkerUnusable("--option clean_caption=true needs: pip install ftfy beautifulsoup4")
    # PixArt rounds to a training resolution, but has tables of those for only four model sizes.
    if class_name.startswith("PixArt") and "use_resolution_binning" in accepted:
        size = pipeline.transformer.config.sample_size
        settings["use_resolution_binning"] = size in _PIXART_BINNED_SIZES
    return settings


def _ignores_guidance(pipeline: Any) -> bool:
    """Check whether a pipeline accepts a guidance scale that has no effect.

    Flux passes guidance to the model as an input, which some models, such as schnell, lack.
    """
    distilled = "true_cfg_scale" in inspect.signature(pipeline.__call__).parameters
    return distilled and not pipeline.transformer.config.get("guidance_embeds", True)
