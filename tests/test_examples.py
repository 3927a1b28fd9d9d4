"""The examples run as their docstrings say, on tiny models."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import fidfleet
import tiny_models
from making import pictures

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_tutorial(example, torchvision_weights, monkeypatch):
    monkeypatch.setenv("FIDFLEET_WEIGHTS", str(torchvision_weights))
    shown = example("tutorial.py", "--samples", 12, "--steps", 20)
    for line in ("N(3, 1): 9.000", "N(0, 9): 4.000", "stretched: 0.536", "Better: "):
        assert line in shown
    by_hand, scored = re.search(r"\(12, 2048\): (\S+) by hand, (\S+) from", shown).groups()
    assert float(by_hand) == pytest.approx(float(scored), abs=0.011)
    assert all(Path(".demo", name).stat().st_size for name in ("gaussians.png", "features.png"))


def test_latent_diffusion_against_an_adm_reference(command, standin_weights, monkeypatch):
    monkeypatch.delenv("FIDFLEET_PROTOCOL")
    shutil.copy(EXAMPLES / "latent_diffusion.py", ".")
    raw, average = (tiny_models.unet(seed, channels=4, classes=1001) for seed in (0, 1))
    torch.save({"model": raw.state_dict(), "ema": average.state_dict()}, "model.pt")
    Path("unet.json").write_text(raw.to_json_string())
    tiny_models.vae().save_pretrained("sd-vae-ft-ema")
    # Against a point at the origin, a Fréchet distance is the mean's length and the variance.
    zeros = {"mu": np.zeros(2048), "sigma": np.zeros((2048, 2048))}
    zeros |= {"mu_s": np.zeros(2023), "sigma_s": np.zeros((2023, 2023))}
    np.savez_compressed("VIRTUAL_imagenet256_labeled.npz", pictures(8), **zeros)

    documented = re.search(
        r"fidfleet (score.*?)\n\n", Path("latent_diffusion.py").read_text(), re.DOTALL
    )[1]
    small = ["-n", 10, "--option", "steps=2", "--weights", standin_weights, "--json"]
    done = command(*shlex.split(documented.replace("\\\n", "")), *small)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert list(result["metrics"]) == ["fid", "sfid", "is", "precision", "recall"]
    assert result["samples"]["generator"]["labels"] == "random"
    assert any("stored statistics" in note and "its 8 images" in note for note in result["notes"])

    features = fidfleet.features(result["job"])[0].astype(float)
    expected = np.sum(features.mean(0) ** 2) + features.var(0, ddof=1).sum()
    assert result["metrics"]["fid"]["value"] == pytest.approx(expected, rel=1e-6)


def test_text_to_image(example, real, tmp_path):
    tiny_models.text_to_image(tmp_path / "tokens").save_pretrained("model")
    Path("captions.txt").write_text("a cat\na dog\n")
    shown = example(
        "text_to_image.py", "model", "captions.txt", real, "-n", 6, "--steps", 2, "--size", 8
    )
    assert len(set(re.findall(r"FID (\S+)", shown))) == 3
    assert shown.count(", best") == 1


def test_every_benchmark_still_imports():
    folder = EXAMPLES.parent / "benchmarks"
    names = ", ".join(path.stem for path in folder.glob("*.py"))
    done = subprocess.run([sys.executable, "-c", f"import harness, {names}"], cwd=folder)
    assert done.returncode == 0
