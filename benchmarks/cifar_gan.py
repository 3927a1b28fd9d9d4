"""Trains a small GAN on CIFAR-10, so that benchmarks have a real generator's samples.

It takes about a minute on a GPU, and hours on a CPU.
"""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

LATENT, BATCH = 128, 128


def generated(images: np.ndarray, count: int, steps: int = 6000) -> np.ndarray:
    """Train on (N, 32, 32, 3) `images`, and return `count` samples of the same form."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    real = torch.from_numpy(images).to(device).permute(0, 3, 1, 2) / 127.5 - 1
    generator, critic = _generator().to(device), _critic().to(device)
    train_generator, train_critic = (
        torch.optim.Adam(model.parameters(), 3e-4, betas=(0.5, 0.99))
        for model in (generator, critic)
    )
    for _ in range(steps):
        fake = generator(torch.randn(BATCH, LATENT, 1, 1, device=device))
        batch = real[torch.randint(len(real), [BATCH], device=device)]
        train_critic.zero_grad()
        losses = functional.softplus(critic(fake.detach())) + functional.softplus(-critic(batch))
        losses.mean().backward()
        train_critic.step()
        train_generator.zero_grad()
        functional.softplus(-critic(fake)).mean().backward()
        train_generator.step()
    with torch.no_grad():
        noise = torch.randn(count, LATENT, 1, 1, device=device)
        samples = torch.cat([generator.eval()(each) for each in noise.split(500)])
    return (samples * 127.5 + 128).clamp(0, 255).byte().permute(0, 2, 3, 1).cpu().numpy()


def _generator() -> nn.Module:
    return nn.Sequential(
        *(nn.ConvTranspose2d(LATENT, 512, 4), nn.BatchNorm2d(512), nn.ReLU()),
        *(nn.ConvTranspose2d(512, 256, 4, 2, 1), nn.BatchNorm2d(256), nn.ReLU()),
        *(nn.ConvTranspose2d(256, 128, 4, 2, 1), nn.BatchNorm2d(128), nn.ReLU()),
        *(nn.ConvTranspose2d(128, 3, 4, 2, 1), nn.Tanh()),
    )


def _critic() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 128, 4, 2, 1), nn.LeakyReLU(0.2)),
        *(nn.Conv2d(128, 256, 4, 2, 1), nn.BatchNorm2d(256), nn.LeakyReLU(0.2)),
        *(nn.Conv2d(256, 512, 4, 2, 1), nn.BatchNorm2d(512), nn.LeakyReLU(0.2)),
        nn.Conv2d(512, 1, 4),
    )
