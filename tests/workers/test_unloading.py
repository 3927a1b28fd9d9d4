"""A job in one process leaves no model in memory."""

import gc
import weakref
from pathlib import Path
from unittest import mock

import torch

import fidfleet
import standins
from making import pictures

MODEL = """import torch
def load(checkpoint, device):
    return torch.in_a_cycle(lambda batch: batch.noise(3, 8, 8).tanh())
"""


def test_one_collection_frees_a_generator_and_a_network_that_are_in_cycles(monkeypatch):
    models, load = [], standins.load_tiny

    def in_a_cycle(model):
        model.itself = model
        models.append(weakref.ref(model))
        return model

    # The generator's own modules are imported afresh, so it gets this through a library.
    monkeypatch.setattr(torch, "in_a_cycle", in_a_cycle, raising=False)
    monkeypatch.setattr(standins, "load_tiny", lambda *arguments: in_a_cycle(load(*arguments)))
    Path("model.py").write_text(MODEL)
    with mock.patch.object(gc, "collect", wraps=gc.collect) as collect:
        fidfleet.score(generator="model:load", n=4, reference=pictures(4))
    assert ([model() for model in models], collect.call_count) == ([None, None], 1)
