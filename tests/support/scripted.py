"""A generator whose mishaps are scripted by files in $SCRIPT, which are no part of its identity."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import torch


def is_held(hold):
    """An empty file holds every process, and one with a process id holds only that one."""
    with suppress(FileNotFoundError):
        return hold.read_text() in ("", str(os.getpid()))
    return False


def load(checkpoint, device, shift=0.0, seconds=0.0):
    script = Path(os.environ["SCRIPT"]) if "SCRIPT" in os.environ else None

    def note(name, text):
        if script:
            with (script / name).open("a") as log:
                log.write(f"{os.getpid()} {text}\n")

    def sample(batch):
        first = batch.indices[0]
        note("batches", f"{first} {len(batch)} {shift}")
        if script:
            while is_held(script / f"hold-{first}"):
                time.sleep(0.05)
            if (script / f"die-{first}-{shift}").exists():
                os.kill(os.getpid(), signal.SIGKILL)
            if (script / "small-memory").exists() and len(batch) > 4:
                raise torch.OutOfMemoryError("CUDA out of memory")
            time.sleep(seconds)
        return torch.tanh(batch.noise(3, 8, 8) + shift)

    note("loads", shift)
    if checkpoint:
        shift += float(checkpoint.read_text())
    return sample
