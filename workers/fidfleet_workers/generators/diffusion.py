"""Diffusers pipelines and training folders as generators. Samples are in 0..1."""

import inspect
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fidfleet_storage.errors import BadInput, Unfit, unknown
from fidfleet_workers.generators import hub
from fidfleet_workers.generators.batch import Batch, Sampler

try:
    import diffusers
except ImportError:
    raise Unfit(hub.INSTALL) from None

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_SCHEDULE = "scheduler/scheduler_config.json"
_UNETS = ("unet", "unet_ema")
_SCHEDULERS = {
    "ddpm": "DDPMScheduler",
    "ddim": "DDIMScheduler",
    "pndm": "PNDMScheduler",
    "euler": "EulerDiscreteScheduler",
    "euler-ancestral": "EulerAncestralDiscreteScheduler",
    "heun": "HeunDiscreteScheduler",
    "dpm": "DPMSolverMultistepScheduler",
    "unipc": "UniPCMultistepScheduler",
}


def load(
    checkpoint: Path,
    device: torch.device,
    steps: int | None = None,
    scheduler: str | None = None,
    guidance: float | None = None,
    dtype: str = "float32",
    variant: str | None = None,
    key: str | None = None,
    height: int | None = None,
    width: int | None = None,
    base: Path | None = None,
    schedule: Path | None = None,
) -> Sampler:
    if steps is not None and not (isinstance(steps, int | float) and steps >= 1 and steps % 1 == 0):
        raise BadInput(f"--option steps={steps} must be a whole number, from 1 up.")
    steps = steps and int(steps)
    if dtype not in _DTYPES:
        raise unknown("dtype", dtype, _DTYPES)
    if (height is None) != (width is None):  # some pipelines would ignore the one
        raise BadInput("Give both --option height and --option width, or neither.")
    diffusers.utils.logging.disable_progress_bar()
    pipeline = _pipeline(checkpoint, _DTYPES[dtype], variant, key, base).to(device)
    whole, own_schedule = (checkpoint / hub.INDEX).exists(), checkpoint / _SCHEDULE
    if not schedule and own_schedule.exists() and (base or not whole):
        schedule = own_schedule
    assumed = not (base or schedule or whole)
    if scheduler or schedule:
        config = json.loads(schedule.read_bytes()) if schedule else pipeline.scheduler.config
        name = scheduler or config.get("_class_name", "ddpm")
        pipeline.scheduler = _scheduler_class(name).from_config(config)
    settings = {"guidance_scale": guidance, "height": height, "width": width}
    settings = {name: value for name, value in settings.items() if value is not None}
    if set(pipeline.components) != {"unet", "scheduler"} or not hasattr(pipeline.scheduler, "step"):
        return _Pipeline(pipeline, settings | ({"num_inference_steps": steps} if steps else {}))
    if settings:
        raise BadInput("A plain UNet takes no guidance, height or width. Leave those options out.")
    note = (
        f"{checkpoint.name} has no noise schedule, so diffusers' default was used (1,000 linear "
        "steps, predicting noise). Give another with --asset schedule=scheduler_config.json."
    )
    return _PixelDiffusion(pipeline.unet.eval(), pipeline.scheduler, steps, (note,) * assumed)


def _pipeline(
    folder: Path, dtype: torch.dtype, variant: str | None, key: str | None, base: Path | None
) -> Any:
    unets = [name for name in _UNETS if (folder / name / "config.json").exists()]
    if not unets and any(folder.glob("diffusion_pytorch_model*")):
        unets = ["."]
    if key is None and len(unets) > 1:
        raise BadInput(f"{folder.name} holds unet and unet_ema. Choose one with --option key=NAME.")
    if key is not None and key not in unets:
        raise unknown(f"key of {folder.name}", key, unets)
    whole = (folder / hub.INDEX).exists() and base is None
    if not whole and not unets:
        raise BadInput(
            f"{folder.name} has no {hub.INDEX}, unet or unet_ema. Give the folder that "
            "save_pretrained wrote, or a checkpoint folder of a diffusers training script."
        )
    replaced: dict[str, Any] = {}
    if not whole or key:
        path = folder / (key or unets[0])
        conditional = "cross_attention_dim" in json.loads((path / "config.json").read_bytes())
        if conditional and not (whole or base):
            raise BadInput(
                f"{folder.name} holds only the UNet of a larger pipeline. "
                "Give the rest with --asset base=PIPELINE_FOLDER."
            )
        model: Any = diffusers.UNet2DConditionModel if conditional else diffusers.UNet2DModel
        replaced["unet"] = model.from_pretrained(path, dtype=dtype, variant=variant)
        if not (whole or base):
            return diffusers.DDPMPipeline(replaced["unet"], diffusers.DDPMScheduler())
    source = base or folder
    hub.check_no_code(source)
    if "safety_checker" in json.loads((source / hub.INDEX).read_bytes()):
        # It would replace some samples with black images.
        replaced |= {"safety_checker": None, "requires_safety_checker": False}
    return diffusers.DiffusionPipeline.from_pretrained(
        source, dtype=dtype, variant=variant, **replaced
    )


def _scheduler_class(name: str) -> Any:
    classes = [each for each in dir(diffusers) if each.endswith("Scheduler")]
    if _SCHEDULERS.get(name, name) not in classes:
        raise unknown("scheduler (or class name in diffusers)", name, _SCHEDULERS)
    return getattr(diffusers, _SCHEDULERS.get(name, name))


def _generators(batch: Batch) -> list[torch.Generator]:
    """One for each sample, and on the CPU, so that neither batch nor device changes the noise."""
    return [torch.Generator().manual_seed(seed) for seed in batch.seeds]


@dataclass(frozen=True)
class _PixelDiffusion:
    """A UNet and a scheduler. Their own pipelines take neither labels nor every scheduler."""

    unet: Any
    scheduler: Any
    steps: int | None
    notes: tuple[str, ...]

    def __call__(self, batch: Batch) -> torch.Tensor:
        if batch.prompts:
            raise BadInput("A plain UNet does not take --prompts.")
        scheduler, config = self.scheduler, self.unet.config
        ancestral = isinstance(scheduler, diffusers.DDPMScheduler)
        steps = self.steps or (scheduler.config.num_train_timesteps if ancestral else 50)
        scheduler.set_timesteps(steps, device=batch.device)
        size = (
            (config.sample_size,) * 2 if isinstance(config.sample_size, int) else config.sample_size
        )
        x = batch.noise(config.in_channels, *size) * scheduler.init_noise_sigma
        stochastic = "generator" in inspect.signature(scheduler.step).parameters
        randomness = {"generator": _generators(batch)} if stochastic else {}
        for time in scheduler.timesteps:
            scaled = scheduler.scale_model_input(x, time).to(self.unet.dtype)
            predicted = self.unet(scaled, time, class_labels=batch.labels).sample.float()
            x = scheduler.step(predicted, time, x, **randomness).prev_sample
        images: torch.Tensor = x / 2 + 0.5
        return images


@dataclass(frozen=True)
class _Pipeline:
    pipeline: Any
    settings: dict[str, Any]

    def __call__(self, batch: Batch) -> torch.Tensor:
        accepted = inspect.signature(self.pipeline.__call__).parameters
        labels = None if batch.labels is None else batch.labels.tolist()
        arguments = dict(self.settings)
        for name, option, values in (
            ("prompt", "--prompts", batch.prompts),
            ("class_labels", "--classes", labels),
        ):
            if (name in accepted) != (values is not None):
                need = "needs" if values is None else "does not take"
                raise BadInput(f"{type(self.pipeline).__name__} {need} {option}.")
            if values is not None:
                arguments[name] = values
        if arguments.keys().isdisjoint({"prompt", "class_labels"}):
            arguments["batch_size"] = len(batch)
        # Some pipelines swallow arguments that they do not know.
        if ignored := arguments.keys() - accepted.keys():
            name = type(self.pipeline).__name__
            raise BadInput(f"{name} does not take {', '.join(ignored)}. Leave that option out.")
        self.pipeline.set_progress_bar_config(disable=True)
        output = self.pipeline(generator=_generators(batch), output_type="np", **arguments)
        return torch.from_numpy(output.images).permute(0, 3, 1, 2)
