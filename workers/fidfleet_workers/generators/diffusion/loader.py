"""The entry point of `--generator diffusers` on a worker."""

import copy
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fidfleet_storage.errors import BadInput, WorkerUnusable
from fidfleet_workers.generators.batch import Sampler
from fidfleet_workers.generators.diffusion import hub
from fidfleet_workers.generators.diffusion.load_plan import LoadPlan, make_load_plan
from fidfleet_workers.generators.diffusion.options import check_options

try:
    import diffusers
    import transformers
except ImportError:
    raise WorkerUnusable(hub.INSTALL_HINT) from None

from fidfleet_workers.generators.diffusion.assembly import assemble, set_scheduler
from fidfleet_workers.generators.diffusion.samplers import PipelineSampler, UNetSampler

_COUNTS = ("steps", "height", "width")  # which JSON may give as 50.0
_CALL_OPTIONS = (*_COUNTS, "guidance", "clean_caption")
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
    sampling = dict(steps=steps, height=height, width=width, scheduler=scheduler)
    loading = dict(dtype=dtype, variant=variant, key=key, lora_scale=lora_scale)
    options = dict(sampling, **loading, guidance=guidance, clean_caption=clean_caption)
    paths = dict(checkpoint=checkpoint, base=base, schedule=schedule, lora=lora)
    roots = {role: path for role, path in paths.items() if path}
    plan = _plan(roots, options)

    diffusers.utils.logging.disable_progress_bar()
    transformers.utils.logging.disable_progress_bar()
    pipeline, notes = assemble(plan, roots, getattr(torch, dtype or "float32"), variant)
    if plan.loras:
        from fidfleet_workers.generators.diffusion.lora import apply_loras  # needs peft

        apply_loras(pipeline, plan.loras, roots, 1.0 if lora_scale is None else lora_scale)
    return _Model(pipeline.to(device), roots, notes).sampler(options)


def _plan(roots: Mapping[str, Path], options: Mapping[str, Any]) -> LoadPlan:
    check_options(options)
    folders = {role: hub.folder_at(path) for role, path in roots.items()}
    return make_load_plan(folders.pop("checkpoint"), folders, options)


class _Model:
    """A loaded pipeline, which can sample with other options without being loaded again."""

    def __init__(self, pipeline: Any, roots: Mapping[str, Path], notes: list[str]) -> None:
        self._pipeline, self._roots, self._notes = pipeline, roots, notes
        self._own_scheduler = getattr(pipeline, "scheduler", None)

    def sampler(self, options: Mapping[str, Any]) -> Sampler:
        """Return the sampling function for a request's options. Earlier ones must not be used."""
        pipeline, plan = self._pipeline, _plan(self._roots, options)
        if self._own_scheduler is not None:
            pipeline.scheduler = copy.deepcopy(self._own_scheduler)
        notes = [*self._notes, *set_scheduler(pipeline, plan.scheduler), *plan.notes]
        sampling = {name: options[name] for name in _CALL_OPTIONS if options.get(name) is not None}
        sampling |= {name: int(sampling[name]) for name in _COUNTS if name in sampling}
        is_plain = set(pipeline.components) == {"unet", "scheduler"}
        if not (is_plain and hasattr(pipeline.scheduler, "step")):
            settings = _call_settings(pipeline, sampling)
            pipeline.set_progress_bar_config(disable=True)
            if "guidance" in sampling and _ignores_guidance(pipeline):
                notes.append(
                    "--option guidance has no effect, since this model has no guidance input."
                )
            return PipelineSampler(pipeline, settings, tuple(notes), self.sampler)
        if extra := sorted(sampling.keys() - {"steps"}):
            raise BadInput(f"A plain UNet takes no {' or '.join(extra)}. Leave out that --option.")
        if plan.scheduler.config is None:
            notes.append(
                f"{self._roots['checkpoint'].name} has no noise schedule, so diffusers' default "
                "was used (1,000 linear steps, predicting noise). Give another with "
                "--asset schedule=scheduler_config.json."
            )
        unet, steps = pipeline.unet.eval(), sampling.get("steps")
        return UNetSampler(unet, pipeline.scheduler, steps, tuple(notes), self.sampler)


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
