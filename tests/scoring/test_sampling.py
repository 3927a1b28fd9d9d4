"""What a generator's own habits must not do to a score."""

import json
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch

import fidfleet
import guides
from fidfleet import BadInput, FidfleetError
from making import pictures, write_files
from oracles import tiny_fid

REFERENCE = pictures(30, seed=1)
TEMPLATE = (
    "import os, json, torch\ndef load(checkpoint, device):\n    {}\n    return lambda batch: {}\n"
)


def score(expression, setup="pass", name="mine", n=20, **options):
    Path(f"{name}.py").write_text(TEMPLATE.format(setup, expression))
    return fidfleet.score(generator=f"{name}:load", n=n, reference=REFERENCE, **options)


@pytest.mark.parametrize("n", [6, 400])
@pytest.mark.parametrize("values", ["", "* 127 + 128"])
def test_a_stated_range_that_the_values_are_far_outside_is_refused(values, n):
    with pytest.raises(BadInput, match="far outside the stated range of 0 to 1"):
        score(f"batch.noise(3, 8, 8).tanh() {values}", n=n, value_range=(0, 1))


def test_overshoot_and_a_poor_models_spread_still_clamp():
    assert not any(
        "clamped" in note
        for note in score("batch.noise(3, 8, 8).tanh() * 1.1", value_range=(-1, 1)).notes
    )
    wide = score("batch.noise(3, 8, 8)", value_range=(-1, 1), n=200)
    assert any(note.startswith("23% of the values") for note in wide.notes)  # P(|z| > 1.2)


def test_global_randomness_gives_later_outputs_the_pixels_of_the_score():
    noisy = "torch.randn(len(batch), 3, 8, 8).tanh()"
    first = score(noisy, batch_size=7)
    again = score(noisy, batch_size=3, save_samples="saved.npz")
    assert (
        again.fid == first.fid == pytest.approx(tiny_fid(np.load("saved.npz")["arr_0"], REFERENCE))
    )
    assert again.samples.noise_batch_sizes == (7,)


def test_later_outputs_of_other_pixels_are_refused(monkeypatch):
    """As another kind of device would give, which has another global generator."""
    drifting = "(torch.randn(len(batch), 3, 8, 8) * float(os.environ['SIGN'])).tanh()"
    monkeypatch.setenv("SIGN", "1")
    score(drifting)
    monkeypatch.setenv("SIGN", "-1")
    with pytest.raises(FidfleetError, match=r"does not give the samples here.*--recompute"):
        score(drifting, save_samples="saved.npz")
    assert not Path("saved.npz").exists()


SWITCHES = (
    "[torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32, "
    "torch.backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled(), "
    "str(torch.get_default_dtype())]"
)
DEFAULTS = [False, True, False, False, "torch.float32"]
SETTING = (
    "torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True; "
    "torch.backends.cudnn.allow_tf32 = False; torch.use_deterministic_algorithms(True); "
    "torch.set_default_dtype(torch.float64)"
)


def noting(path):
    return f"(json.dump({SWITCHES}, open({str(path)!r}, 'w')), batch.noise(3, 8, 8).tanh())[1]"


def test_each_generator_on_a_worker_starts_from_the_same_switches(cluster, tmp_path):
    cluster.worker("--allow-generator", "first", "--allow-generator", "second", folder=tmp_path)
    score(noting(tmp_path / "first.json"), SETTING, "first", **cluster.settings)
    score(noting(tmp_path / "second.json"), name="second", **cluster.settings)
    assert json.loads(Path("first.json").read_text()) == [True, False, True, True, "torch.float64"]
    assert json.loads(Path("second.json").read_text()) == DEFAULTS


def test_a_callers_switches_and_a_generators_do_not_meet(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    score(noting("seen.json"), "torch.backends.cuda.matmul.allow_tf32 = True")
    assert json.loads(Path("seen.json").read_text()) == [True, *DEFAULTS[1:]]
    assert (torch.backends.cudnn.benchmark, torch.backends.cuda.matmul.allow_tf32) == (True, False)


def test_a_data_loader_with_workers_runs_on_a_fleet(cluster, tmp_path):
    cluster.worker("--allow-generator", "mine", folder=tmp_path)
    loader = "torch.utils.data.DataLoader(batch.noise(3, 8, 8), len(batch), num_workers=1)"
    spread = score(f"next(iter({loader})).tanh()", **cluster.settings)
    assert spread.fid == pytest.approx(score("batch.noise(3, 8, 8).tanh()").fid)


def test_the_versions_of_diffusers_are_recorded_and_a_mixture_is_pointed_out(monkeypatch):
    for version, n in (("0.1", 10), ("0.2", 20)):
        monkeypatch.setitem(sys.modules, "diffusers", types.SimpleNamespace(__version__=version))
        result = score("batch.noise(3, 8, 8).tanh()", n=n, shard_size=10)
        assert any("versions of diffusers (0.1, 0.2)" in note for note in result.notes) == (n == 20)
    assert result.versions["diffusers"] == ("0.1", "0.2")


MODELS = """import torch
class Generator(torch.nn.Linear):
    def __init__(self):
        super().__init__(512, 192)
    def forward(self, noise, labels):
        return super().forward(noise).tanh().view(-1, 3, 8, 8)
"""


def test_the_manuals_generator_takes_the_key_that_the_error_advises():
    Path("mine.py").write_text(guides.blocks("docs/generators.md", "python")[0])
    Path("models.py").write_text(MODELS)
    raw, average = (torch.nn.Linear(512, 192).state_dict() for _ in range(2))
    torch.save({"model": raw, "ema": average}, "both.pt")
    torch.save(average, "average.pt")
    request = dict(generator="mine:load", n=8, reference=REFERENCE)
    with pytest.raises(BadInput, match="--option key="):
        fidfleet.score(checkpoint="both.pt", **request)
    chosen = fidfleet.score(checkpoint="both.pt", options={"key": "ema"}, **request)
    assert chosen.fid == fidfleet.score(checkpoint="average.pt", **request).fid
    assert any("under ema" in note for note in chosen.notes)
    with pytest.raises(BadInput, match="no parameter called key"):
        score("batch.noise(3, 8, 8).tanh()", options={"key": "ema"})


WITH_DECODER = """import fidfleet, models
def load(checkpoint, device, decoder, **others):
    model = fidfleet.load_weights(models.Generator(), checkpoint)
    fidfleet.load_weights(models.Generator(), decoder)
    return lambda batch: model(batch.noise(512), None)
"""


def test_the_key_is_meant_for_the_checkpoint_and_not_for_a_second_file():
    write_files(Path(), {"mine.py": WITH_DECODER, "models.py": MODELS})
    raw, average = (torch.nn.Linear(512, 192).state_dict() for _ in range(2))
    torch.save({"model": raw, "ema": average}, "both.pt")
    torch.save(average, "plain.pt")

    def fid(checkpoint, decoder, **options):
        files = dict(checkpoint=checkpoint, assets={"decoder": decoder}, options=options)
        return fidfleet.score(generator="mine:load", n=8, reference=REFERENCE, **files).fid

    assert fid("both.pt", "plain.pt", key="ema") == fid("plain.pt", "plain.pt")
    with pytest.raises(BadInput, match=r"plain\.pt"):
        fid("plain.pt", "both.pt", key="ema")


def test_a_distributed_checkpoint_keeps_its_hidden_index():
    import torch.distributed.checkpoint as distributed

    Path("mine.py").write_text(guides.blocks("docs/generators.md", "python")[0])
    Path("models.py").write_text(MODELS)
    state = torch.nn.Linear(512, 192).state_dict()
    distributed.save({"model": state}, checkpoint_id="sharded", no_dist=True)
    torch.save(state, "whole.pt")
    sharded, whole = (
        fidfleet.score(generator="mine:load", checkpoint=path, n=8, reference=REFERENCE).fid
        for path in ("sharded", "whole.pt")
    )
    assert sharded == whole
