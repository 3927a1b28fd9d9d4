"""Records what release 0.1.0 made of some inputs, right and wrong: python write_release.py

Run it with that release's packages and tests/support on PYTHONPATH. The archive holds the inputs,
the store, and in answers.json each command with what it printed.
"""

import collections
import contextlib
import io
import json
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

import diffusers
import numpy as np
import torch
from PIL import ImageFile

import tiny_models
from fidfleet.cli.main import app
from fidfleet_workers.generators.dcgan import DCGAN
from making import encoded, named_files, pictures, write_files, write_folder, write_tar
from oracles import tiny_features

MINE = """import collections, torch, fidfleet
from torch import nn

def net():
    return nn.Sequential(collections.OrderedDict(fc=nn.Linear(4, 192), bn=nn.BatchNorm1d(192)))

def load(checkpoint, device):
    model = fidfleet.load_weights(net(), checkpoint)
    return lambda batch: model(batch.noise(4)).tanh().view(-1, 3, 8, 8)
"""
PLAIN = """import torch

def load(checkpoint, device, scale=1):
    def sample(batch):
        shift = torch.tensor([len(p) / 40 for p in batch.prompts or [""] * len(batch)])
        shift += 0 if batch.labels is None else batch.labels / 4
        return (batch.noise(3, 8, 8) + shift[:, None, None, None]).tanh() * scale
    return sample
"""
WATCHES = """[[watch]]
name = "run"
checkpoints = "run/step-*.pt"
generator = "mine:load"
reference = "real"
samples = 6
settle_seconds = 0

[[watch]]
name = "tuning"
checkpoints = "tuning/step-*"
generator = "diffusers"
assets = {base = "dit"}
options = {steps = 2}
classes = 3
reference = "real"
samples = 6
settle_seconds = 0
"""
_DIT = "--generator diffusers --option steps=2 -n 6"
RIGHT = {
    "folder": "folder",
    "tar": "set.tar --metrics kid",
    "draw": "fake.npy -n 4 --seed 3 --prepare adm:8 --shard-size 3",
    "floats": "floats.npy --value-range 0,1",
    "16 bits": "sixteen",
    "statistics": "fake.npy --reference stats.npz --protocol tiny",
    "own code": "--generator plain:load -n 6 --seed 5 --classes 3 --labels random --shard-size 4",
    "prompts": "--generator plain:load -n 6 --prompts prompts.txt",
    "overshoot": "--generator plain:load -n 6 --option scale=1.1 --value-range=-1,1",
    "load_weights": "--generator mine:load --checkpoint run/step-1.pt -n 6",
    "dcgan": "--generator dcgan --checkpoint dcgan.pt -n 6",
    "pipeline": f"{_DIT} --checkpoint dit --classes 3",
}
WRONG = {
    "transformer": f"{_DIT} --checkpoint tuning/step-1 --asset base=dit --classes 3",
    "captions": "--generator plain:load -n 6 --prompts prompts.jsonl",
    "stated depth": "twelve --value-range 0,4080",
    "masks": "masks.tar --column png",
    "unstated depth": "eight",
    "cut file": "cut",
    "contact sheet": "sheet",
    "ema": "--generator mine:load --checkpoint run/step-2.pt -n 6",
    "extra layer": "--generator mine:load --checkpoint extra.pt -n 6",
    "range": "--generator plain:load -n 6 --value-range 0,1",
}
OTHERS = {
    "reference": "reference add real real.npy",
    "board": "board create board --reference real -n 6 --classes 3",
    "right entry": "board submit board fake.npy --name right",
    "wrong entry": "board submit board --name wrong --generator diffusers --option steps=2 "
    "--checkpoint tuning/step-1 --asset base=dit",
    "nightly": "nightly --once",
}


def dit(seed):
    torch.manual_seed(seed)
    return diffusers.DiTTransformer2DModel(
        sample_size=4, num_layers=1, attention_head_dim=2, num_attention_heads=2, out_channels=8
    )


def write_sets():
    fake, real, here = pictures(6), pictures(8, seed=1), Path()
    for name, array in {"fake": fake, "real": real, "floats": fake / np.float32(300)}.items():
        np.save(name, array)
    features = tiny_features(real)
    np.savez("stats.npz", mu=features.mean(0), sigma=np.cov(features.T))
    write_folder(here / "folder", pictures(6, 2))
    write_tar(here / "set.tar", named_files(pictures(6, 3)))
    masks = {f"{i:04d}.mask.png": encoded(image // 128 * 255) for i, image in enumerate(fake)}
    write_tar(here / "masks.tar", named_files(fake) | masks)
    for name, factor in {"sixteen": 257, "twelve": 16, "eight": 1}.items():
        write_folder(here / name, fake[..., 0].astype(np.uint16) * factor)
    write_folder(here / "sheet", [*pictures(11, 4, 4, 4), pictures(1, 5, 8, 24)[0]])
    jpegs = [encoded(image, "JPEG") for image in pictures(3, 6, 16, 16)]
    write_files(here / "cut", {"0.jpg": jpegs[0], "1.jpg": jpegs[1][:-60], "2.jpg": jpegs[2]})


def write_models():
    captions = ["A cat.", "Two dogs on a beach."]
    texts = {"mine.py": MINE, "plain.py": PLAIN, "fidfleet.toml": WATCHES}
    texts["prompts.txt"] = "\n".join(captions)
    texts["prompts.jsonl"] = "\n".join(json.dumps({"prompt": each}) for each in captions)
    write_files(Path(), texts)
    torch.manual_seed(0)
    torch.save({"gen": DCGAN(4, 1).state_dict()}, "dcgan.pt")
    layers = (dict(fc=torch.nn.Linear(4, 192), bn=torch.nn.BatchNorm1d(192)) for _ in range(2))
    raw, ema = (torch.nn.Sequential(collections.OrderedDict(each)) for each in layers)
    Path("run").mkdir()
    torch.save(raw.state_dict(), "run/step-1.pt")
    torch.save({"model": raw.state_dict(), "ema": dict(ema.named_parameters())}, "run/step-2.pt")
    torch.save(raw.state_dict() | {"label_emb.weight": torch.ones(3, 4)}, "extra.pt")
    scheduler = diffusers.DDIMScheduler()
    diffusers.DiTPipeline(dit(0), tiny_models.vae(), scheduler).save_pretrained("dit")
    dit(1).save_pretrained("tuning/step-1")


def answer(line):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        app([*line.split(), "--json"], standalone_mode=False)
    return {"command": line, "printed": json.loads(printed.getvalue())}


def main(archive):
    write_sets()
    write_models()
    os.environ.update(FIDFLEET_STORE="store", FIDFLEET_CACHE="cache", FIDFLEET_PROTOCOL="tiny")
    ImageFile.LOAD_TRUNCATED_IMAGES = True  # as a training script does
    answers = {"others": {name: answer(line) for name, line in OTHERS.items()}}
    for group, lines in {"right": RIGHT, "wrong": WRONG}.items():
        answers[group] = {n: answer(f"score --reference real {line}") for n, line in lines.items()}
    Path("answers.json").write_text(json.dumps(answers))
    shutil.rmtree("cache")
    with tarfile.open(archive, "w:xz") as packed:
        for path in sorted(Path().iterdir()):
            packed.add(path)


if __name__ == "__main__":
    target = Path(__file__).absolute().with_name("release-0.1.0.tar.xz")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(target)
