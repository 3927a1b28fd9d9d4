"""Cheap networks, declared through an entry point just as another package would."""

import os
import signal
import time
from dataclasses import replace

import numpy as np

import fidfleet

SIZE = 8
TINY = fidfleet.Protocol("tiny", "standins:load_tiny", 64, None, "bilinear", SIZE)
TINY_OTHER = replace(TINY, resize="tensorflow")
WIDE = replace(TINY, network="standins:load_wide", features=2048)
SLEEPY = replace(TINY, network="standins:load_sleepy")
_SIMULATION = []


def projection(features):
    return np.random.RandomState(0).standard_normal((3 * SIZE * SIZE, features)) / 8


def load_tiny(weights, device, dtype, features=64):
    import torch

    if os.environ.get("STANDIN_SEGFAULTS"):  # as a broken driver does
        os.kill(os.getpid(), signal.SIGKILL)
    if os.environ.get("STANDIN_TF32") and not _SIMULATION:  # for the rest of this process
        from simulated_tf32 import simulated_tf32

        _SIMULATION.append(simulated_tf32())
        _SIMULATION[0].__enter__()
    matrix = torch.from_numpy(projection(features)).to(device, dtype)
    return lambda images: torch.tanh(images.flatten(1) @ matrix)


def load_wide(weights, device, dtype):
    return load_tiny(weights, device, dtype, features=2048)


def load_sleepy(weights, device, dtype):
    """Waits as a process does for its GPU."""
    network, seconds = load_tiny(weights, device, dtype), float(os.environ["STANDIN_SECONDS"])

    def forward(images):
        time.sleep(len(images) * seconds)
        return network(images)

    return forward
