"""A class-conditional latent diffusion model, scored as papers on ImageNet do. From this folder:

    fidfleet score --generator latent_diffusion:load --checkpoint model.pt --option key=ema \
        --asset config=unet.json --asset vae=sd-vae-ft-ema --option guidance=1.5 \
        --classes 1000 --labels random -n 50000 \
        --reference VIRTUAL_imagenet256_labeled.npz --metrics sfid,is,precision,recall

To use your own model, change the line that builds it. The last class stands for "no class".
"""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from diffusers import AutoencoderKL, DDIMScheduler, UNet2DModel

import fidfleet


def load(
    checkpoint: Path,
    device: torch.device,
    config: Path,
    vae: Path,
    key: str | None = None,
    guidance: float = 1.5,
    steps: int = 50,
) -> Callable[[fidfleet.Batch], torch.Tensor]:
    model = UNet2DModel.from_config(json.loads(config.read_bytes()))
    model = fidfleet.load_weights(model, checkpoint, key).to(device)
    decoder = AutoencoderKL.from_pretrained(vae).to(device)
    scheduler = DDIMScheduler(clip_sample=False)
    size, no_class = model.config.sample_size, model.config.num_class_embeds - 1

    def sample(batch: fidfleet.Batch) -> torch.Tensor:
        labels = torch.cat([batch.labels, torch.full_like(batch.labels, no_class)])
        latents = batch.noise(model.config.in_channels, size, size)
        scheduler.set_timesteps(steps)
        for time in scheduler.timesteps:
            guided, free = model(torch.cat([latents, latents]), time, labels).sample.chunk(2)
            latents = scheduler.step(free + guidance * (guided - free), time, latents).prev_sample
        return decoder.decode(latents / decoder.config.scaling_factor).sample

    return sample
