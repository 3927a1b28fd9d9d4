"""The scripts of the training guide run as they are printed, with smaller numbers."""

import ast
import runpy
from pathlib import Path

import lightning
import pytest
import torch

import fidfleet
from fidfleet.integrations.torchmetrics import FrechetInceptionDistance
from guides import blocks
from small_gan import REFERENCE, chw
from torchrun import torchrun

DDP, LIGHTNING, IMPORT, FLEET = blocks("docs/training.md", "python")
MINE = """
import torch
import fidfleet

device = "cpu"
pixels = torch.randint(256, (30, 3, 8, 8), generator=torch.Generator().manual_seed(0)).byte()
real_images = torch.utils.data.TensorDataset(pixels)


def Generator():
    layers = torch.nn.Linear(512, 192), torch.nn.Tanh(), torch.nn.Unflatten(1, (3, 8, 8))
    return torch.nn.Sequential(*layers)


def train_step(model):
    model.zero_grad()
    model(torch.randn(4, 512)).mean().backward()
    torch.optim.SGD(model.parameters(), lr=10).step()


def load(checkpoint, device):
    model = fidfleet.load_weights(Generator(), checkpoint)
    return lambda batch: model(batch.noise(512))
"""
GAN = """
import lightning

loader = torch.utils.data.DataLoader(pixels, 4)


class GAN(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.generator = Generator()

    def sample(self, count):
        generator = torch.Generator().manual_seed(self.global_rank * 100 + self.calls)
        self.calls += 1
        return self.generator(torch.randn(count, 512, generator=generator))

    def training_step(self, batch):
        return self.sample(len(batch)).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    calls = 0
"""


def write(script, mine=MINE):
    smaller = {"100_000": "4", "10_000": "2", "50_000": "120", "max_epochs=100": "max_epochs=2"}
    for large, small in smaller.items():
        script = script.replace(large, small)
    Path("mine.py").write_text(mine)
    Path("train.py").write_text(script)


def test_the_ddp_loop(shown):
    write(DDP)
    logged = list(map(ast.literal_eval, torchrun(2, "train.py").splitlines()))
    late, early = shown("list --name run-7")["jobs"]
    assert (early["tags"], late["tags"]) == ({"step": 2}, {"step": 4})
    assert [each["eval/fid"] for each in logged] == [
        job["metrics"]["fid"]["value"] for job in (early, late)
    ]
    comparison = fidfleet.compare(early["job"], late["job"])
    assert comparison.paired and comparison.difference


def test_lightning_on_two_ranks(shown):
    two = "accelerator='cpu', devices=2, strategy='ddp', logger=False, enable_progress_bar=False, "
    script = LIGHTNING.replace("Trainer(", f"Trainer({two}")
    # Only one rank prints, since the output of two can run together.
    write(f"{script}trainer.print(trainer.callback_metrics['val/kid'].item())", MINE + GAN)
    printed = torchrun(2, "train.py").split()[-1]
    late, early = shown("list --name run-8")["jobs"]
    assert (early["tags"], late["tags"]) == ({"step": 4}, {"step": 8})
    assert late["metrics"]["kid"]["value"] == pytest.approx(float(printed), rel=1e-6)
    result = fidfleet.status(late["job"]).result
    assert (result.samples.count, result.reference.count) == (30, 30)


def test_the_drop_in_in_lightnings_log(standin_weights):
    exec(IMPORT, imported := {})
    assert imported["FrechetInceptionDistance"] is FrechetInceptionDistance
    images = chw(REFERENCE[:4])

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.fid = FrechetInceptionDistance(feature_extractor_weights_path=standin_weights)

        def validation_step(self, batch):
            self.fid.update(batch, real=True)
            self.fid.update(batch // 2, real=False)
            self.log("fid", self.fid)

    model = Model()
    trainer = lightning.Trainer(accelerator="cpu", logger=False, precision="bf16-mixed")
    (logged,) = trainer.validate(model, torch.utils.data.DataLoader(images, 2))
    assert model.fid.real_features_num_samples == 0
    options = dict(protocol="torchmetrics", weights=standin_weights)
    expected = fidfleet.score(images // 2, reference=images, **options).fid
    assert logged["fid"] == pytest.approx(expected, rel=1e-5)


def test_handing_a_checkpoint_to_a_fleet(cluster, real, shown, monkeypatch, capsys):
    write(FLEET)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setenv("FIDFLEET_STORE", cluster.settings["store"])
    shown(f"reference add celeba {real}")
    monkeypatch.setenv("FIDFLEET_BROKER", cluster.settings["broker"])
    job = runpy.run_path("train.py")["job"]
    assert capsys.readouterr().out == "running\n"  # with no worker yet
    Path("latest.pt").rename("then.pt")
    cluster.worker("--allow-code")
    result = fidfleet.wait("run-9")
    monkeypatch.delenv("FIDFLEET_BROKER")
    request = dict(generator="mine:load", checkpoint="then.pt", n=120, reference=real)
    assert result.job == job
    assert result.fid == pytest.approx(fidfleet.score(**request, store="here").fid, rel=1e-5)
