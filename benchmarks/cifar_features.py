"""Real features of CIFAR-10 for the statistical benchmarks, extracted once into the user's cache.

    python benchmarks/cifar_features.py [inception] [dinov2] [--weights FILE]

Each network takes about two minutes on a GPU, and two hours on two cores. Features are kept as
float16, whose rounding is a two-thousandth of each value.
"""

import argparse
import io
import tarfile
from functools import cache
from pathlib import Path

import numpy as np
import platformdirs
from PIL import Image, ImageFilter

import harness

import fidfleet

FOLDER = platformdirs.user_cache_path("fidfleet-benchmarks")
PROTOCOLS = {"inception": "torchvision", "dinov2": "dinov2"}
SETS = ("test", "train", "degraded", "generated")


def features(network: str, name: str, weights: Path | None = None) -> np.ndarray:
    """Load a set's features. All sets but "generated" hold ten equal classes, one after another."""
    path = FOLDER / f"{network}-{name}.npy"
    if not path.exists():
        if weights is None and network == "dinov2":
            from huggingface_hub import hf_hub_download

            weights = Path(hf_hub_download("facebook/dinov2-small", "model.safetensors"))
        with harness.workspace() as store:
            options = dict(protocol=PROTOCOLS[network], weights=weights, store=store)
            result = fidfleet.score(images(name), reference=images("test")[:2], **options)
            rows = fidfleet.features(result, store=store)[0]
        FOLDER.mkdir(parents=True, exist_ok=True)
        np.save(path, rows.astype(np.float16))
    return np.load(path).astype(np.float32)


@cache
def images(name: str) -> np.ndarray:
    if name == "generated":
        from cifar_gan import generated

        return generated(images("train"), 50_000)
    if name == "degraded":
        random = np.random.RandomState(0)
        originals = images("train").reshape(10, -1, 32, 32, 3)[:, :1500].reshape(-1, 32, 32, 3)
        return np.stack([_degrade(image, random) for image in originals])
    with tarfile.open(harness.CIFAR / "cifar10-60k.tar.xz") as archive:
        files = {
            member.name: archive.extractfile(member).read()
            for member in archive
            if member.isfile() and member.name.startswith(name)
        }
    return np.stack([Image.open(io.BytesIO(files[path])).convert("RGB") for path in sorted(files)])


def _degrade(image: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """Blur and add noise, each by an amount that differs between images."""
    blurred = Image.fromarray(image).filter(ImageFilter.GaussianBlur(random.uniform(0, 0.8)))
    noise = random.normal(0, random.uniform(0, 8), image.shape)
    return (blurred + noise).round().clip(0, 255).astype(np.uint8)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(PROTOCOLS))
    parser.add_argument("--weights", type=Path, help="for a machine that cannot download them")
    arguments = parser.parse_args()
    for network in arguments.networks:
        for name in SETS:
            print(network, name, features(network, name, arguments.weights).shape, flush=True)
