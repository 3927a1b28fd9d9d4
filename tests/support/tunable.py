"""A generator with sampler options, whose FID is lowest at shift 0 and scale 1.

Its checkpoint is a further shift. It notes its loads and batches in $SCRIPT, as `scripted` does.
"""

import os
import time
from pathlib import Path

import torch


def note(name, text):
    if "SCRIPT" in os.environ:
        with Path(os.environ["SCRIPT"], name).open("a") as log:
            log.write(f"{os.getpid()} {text}\n")


def load(checkpoint, device, gain=1.0):
    own = float(checkpoint.read_text()) if checkpoint else 0.0
    note("loads", own)

    def sample(batch, shift=0.0, scale=1.0, nan_from=None):
        first = batch.indices[0]
        note("batches", f"{first} {len(batch)} {own},{gain},{shift},{scale}")
        while "SCRIPT" in os.environ and Path(os.environ["SCRIPT"], f"hold-{first}").exists():
            time.sleep(0.05)
        broken = torch.nan if nan_from is not None and first >= nan_from else 1
        return torch.tanh(batch.noise(3, 8, 8) * scale * gain + shift + own) * broken

    return sample


def real_images(count=600):
    noise = torch.randn(count, 8, 8, 3, generator=torch.Generator().manual_seed(1))
    return (noise.tanh() * 127.5 + 128).clamp(0, 255).byte().numpy()
