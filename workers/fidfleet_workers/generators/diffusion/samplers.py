"""Generates a batch of images from a plain UNet or from a pipeline."""

import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import diffusers
import torch

from fidfleet_storage.errors import BadInput, describe
from fidfleet_workers.generators.batch import Batch, Sampler


@dataclass(frozen=True)
class UNetSampler:
    """Runs the denoising loop for a plain UNet and a scheduler.

    The pipelines that diffusers has for such models take neither labels nor every scheduler. With
    `steps=None`, the scheduler's usual number is used. `notes` are added to the result.
    `with_options` returns the sampler of the same model for another request's options.
    """

    unet: Any
    scheduler: Any
    steps: int | None
    notes: tuple[str, ...]
    with_options: Callable[[Mapping[str, Any]], Sampler]

    def __call__(self, batch: Batch) -> torch.Tensor:
        if batch.prompts:
            raise BadInput("A plain UNet does not take --prompts.")
        conditional = getattr(self.unet, "class_embedding", None) is not None
        if conditional != (batch.labels is not None):
            raise BadInput(f"This UNet {'needs' if conditional else 'does not take'} --classes.")
        scheduler, config = self.scheduler, self.unet.config
        with _reported_as_scheduler_error("this UNet", scheduler):
            scheduler.set_timesteps(self.steps or self._default_steps(), device=batch.device)
        size = config.sample_size
        size = (size, size) if isinstance(size, int) else size
        x = batch.noise(config.in_channels, *size) * scheduler.init_noise_sigma
        stochastic = "generator" in inspect.signature(scheduler.step).parameters
        randomness = {"generator": _generators(batch)} if stochastic else {}
        channels = self._channels_for_scheduler()
        for time in scheduler.timesteps:
            scaled = scheduler.scale_model_input(x, time).to(self.unet.dtype)
            predicted = self.unet(scaled, time, class_labels=batch.labels).sample.float()
            x = scheduler.step(predicted[:, :channels], time, x, **randomness).prev_sample
        images: torch.Tensor = x / 2 + 0.5
        return images

    def _channels_for_scheduler(self) -> int:
        """Count the UNet's output channels that should be passed to the scheduler.

        A UNet may predict a variance in extra channels after the noise. Only DDPM uses those.
        """
        given, predicted = int(self.unet.config.in_channels), int(self.unet.config.out_channels)
        if predicted != 2 * given:
            return predicted
        if self.scheduler.config.get("variance_type") not in ("learned", "learned_range"):
            raise BadInput(
                f"This UNet makes {predicted} channels from {given}, but its schedule has no "
                "learned variance. Give --asset schedule=scheduler_config.json with the "
                "variance_type that it was trained with, such as learned_range."
            )
        return predicted if type(self.scheduler).__name__.startswith("DDPM") else given

    def _default_steps(self) -> int:
        """Return the number of steps that the scheduler's own pipeline uses by default."""
        if isinstance(self.scheduler, diffusers.DDPMScheduler):
            return int(self.scheduler.config.num_train_timesteps)
        return 1 if isinstance(self.scheduler, diffusers.CMStochasticIterativeScheduler) else 50


@dataclass(frozen=True)
class PipelineSampler:
    """Generates images by calling a diffusers pipeline.

    `settings` are keyword arguments for every call. `notes` are added to the result.
    `with_options` returns the sampler of the same model for another request's options.
    """

    pipeline: Any
    settings: Mapping[str, Any]
    notes: tuple[str, ...]
    with_options: Callable[[Mapping[str, Any]], Sampler]

    def __call__(self, batch: Batch) -> torch.Tensor:
        accepted = inspect.signature(self.pipeline.__call__).parameters
        labels = None if batch.labels is None else batch.labels.tolist()
        arguments, class_name = dict(self.settings), type(self.pipeline).__name__
        for name, option, values in (
            ("prompt", "--prompts", batch.prompts),
            ("class_labels", "--classes", labels),
        ):
            if (name in accepted) != (values is not None):
                verb = "needs" if values is None else "does not take"
                raise BadInput(f"{class_name} {verb} {option}.")
            if values is not None:
                arguments[name] = values
        if arguments.keys().isdisjoint({"prompt", "class_labels"}):
            if "batch_size" not in accepted:
                raise BadInput(
                    f"{class_name} needs inputs other than prompts or classes. Call it in a "
                    "generator function and pass --generator MODULE:FUNCTION."
                )
            arguments["batch_size"] = len(batch)
        with _reported_as_scheduler_error(class_name, getattr(self.pipeline, "scheduler", None)):
            output = self.pipeline(generator=_generators(batch), output_type="np", **arguments)
        return torch.from_numpy(output.images).permute(0, 3, 1, 2)


def _generators(batch: Batch) -> list[torch.Generator]:
    """Seed one CPU generator per sample, so that noise depends on neither batch nor device."""
    return [torch.Generator().manual_seed(seed) for seed in batch.seeds]


@contextmanager
def _reported_as_scheduler_error(model: str, scheduler: object) -> Iterator[None]:
    """Convert a failure to compute the time steps into BadInput that names the scheduler.

    Such a failure comes before the first denoising step. `model` is a name for the message.
    """
    try:
        yield
    except (ValueError, TypeError, AssertionError) as error:
        functions = {frame.name for frame in traceback.extract_tb(error.__traceback__)}
        if not functions & {"set_timesteps", "retrieve_timesteps"}:
            raise
        raise BadInput(
            f"{type(scheduler).__name__} cannot make the time steps for {model} "
            f"({describe(error)[:200]}). Choose another --option scheduler, or fewer steps."
        ) from error
