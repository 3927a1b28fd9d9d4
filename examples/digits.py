"""Trains a small dcgan on scikit-learn's 1,797 handwritten digits."""

from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

from fidfleet_workers.generators.dcgan import DCGAN

LATENT, BATCH, STEPS = 16, 32, 700


def prepare(folder: Path, steps: int = STEPS) -> None:
    """Write digits.npy, early.pt and late.pt, unless they are there."""
    if (folder / "late.pt").exists():
        return
    print(f"Training a small dcgan on handwritten digits for {steps} steps", flush=True)
    folder.mkdir(parents=True, exist_ok=True)
    small = torch.tensor(load_digits().images, dtype=torch.float32)[:, None] / 8 - 1
    real = functional.interpolate(small, 64, mode="bilinear")
    np.save(folder / "digits.npy", (real[:, 0] * 127.5 + 128).byte().numpy())

    torch.manual_seed(0)
    generator = DCGAN(LATENT, hidden=16, channels=1)
    critic = nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 2, 1), nn.LeakyReLU(0.2)),
        *(nn.Conv2d(16, 32, 4, 4), nn.LeakyReLU(0.2)),
        *(nn.Flatten(), nn.Linear(32 * 8 * 8, 128), nn.LeakyReLU(0.2), nn.Linear(128, 1)),
    )
    train_generator, train_critic = (
        torch.optim.Adam(model.parameters(), rate, betas=(0.5, 0.99))
        for model, rate in ((generator, 2e-3), (critic, 5e-4))
    )
    for step in range(1, steps + 1):
        fake, batch = generator(torch.randn(BATCH, LATENT)), real[torch.randint(len(real), [BATCH])]
        _descend(
            train_critic,
            functional.softplus(critic(fake.detach())) + functional.softplus(-critic(batch)),
        )
        _descend(train_generator, functional.softplus(-critic(fake)))
        if step in (max(1, steps // 20), steps):
            name = "late.pt" if step == steps else "early.pt"
            torch.save({"gen": generator.state_dict(), "step": step}, folder / name)


def _descend(optimiser: torch.optim.Optimizer, losses: torch.Tensor) -> None:
    optimiser.zero_grad()
    losses.mean().backward()
    optimiser.step()
