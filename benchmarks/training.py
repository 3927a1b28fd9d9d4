"""Scoring inside a training loop: speed beside torchmetrics, and memory against the sample count.

python benchmarks/training.py [speed] [memory]
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch

import harness
from harness import run, table, timed

import fidfleet
from fidfleet.admin.gpu_check.rig import write_seeded_inception
from fidfleet_workers.generators.dcgan import DCGAN

IMAGES = 512  # in the reference, and in each evaluation
PEER_BATCH_SIZES = (2, 4, 8, 16, 64)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def evaluations(make: Callable[[], object], batch: int) -> list[float]:
    """Run one loop twice. Return the seconds of each time, and the last FID."""
    torch.manual_seed(0)
    model, noise = DCGAN().to(DEVICE).eval(), torch.randn(2, IMAGES, 64, device=DEVICE)
    real = torch.rand(IMAGES, 3, 8, 8).repeat_interleave(8, 2).repeat_interleave(8, 3)
    real, state = (real * 255).byte().to(DEVICE), {}

    def evaluate(number: int) -> None:
        if number == 0:
            state["metric"] = make()
            for images in real.split(batch):
                state["metric"].update(images, real=True)
        with torch.no_grad():
            for z in noise[number].split(batch):
                state["metric"].update((model(z) * 127.5 + 128).clamp(0, 255).byte(), real=False)
        result = state["metric"].compute()
        state["fid"] = result.fid if isinstance(result, fidfleet.Result) else result.item()
        state["metric"].reset()

    return [timed(lambda: evaluate(0)), timed(lambda: evaluate(1)), state["fid"]]


def speed(folder: Path) -> None:
    from torchmetrics.image.fid import FrechetInceptionDistance as Original

    from fidfleet.integrations.torchmetrics import FrechetInceptionDistance

    os.environ.update(FIDFLEET_CACHE=str(folder / "cache"), XDG_DATA_HOME=str(folder))
    weights = str(write_seeded_inception(folder / "weights.pth"))

    def metric(kind: type) -> Callable[[], object]:
        arguments = dict(feature_extractor_weights_path=weights, reset_real_features=False)
        return lambda: kind(**arguments).to(DEVICE)

    def seconds_at(batch: int) -> float:
        peer, images = metric(Original)(), torch.zeros(64, 3, 64, 64, device=DEVICE).byte()
        peer.update(images[:batch], real=True)
        return min(
            timed(lambda: [peer.update(each, real=True) for each in images.split(batch)])
            for _ in range(2)
        )

    rates = {batch: 64 / seconds_at(batch) for batch in PEER_BATCH_SIZES}
    table("torchmetrics' update", [["Batch size", "Images a second"], *rates.items()])
    best = max(rates, key=rates.__getitem__)
    tools = {
        "torchmetrics": metric(Original),
        "`Scorer`, with its error bar": lambda: fidfleet.Scorer(
            protocol="torchmetrics", weights=weights
        ),
        "The drop-in": metric(FrechetInceptionDistance),
    }
    runs = {name: evaluations(make, best) for name, make in tools.items()}
    first, second, fid = runs["torchmetrics"]
    header = ["Tool", "First evaluation", "Ratio", "Second", "Ratio", "FID differs by"]
    rows = (
        [n, a, first / a, b, second / b, f"{abs(f / fid - 1):.0e}"] for n, (a, b, f) in runs.items()
    )
    table(f"{IMAGES} samples and real images, in batches of {best}, on {DEVICE}", [header, *rows])


SETUP = """
import sys, torch, fidfleet
count, reference = int(sys.argv[1]), torch.randint(256, (3000, 3, 8, 8), dtype=torch.uint8)
options = dict(protocol="wide", device="cpu", batch_size=50, store=sys.argv[2])
grow = lambda noise: torch.nn.functional.interpolate(noise.tanh(), 256)
"""
LOOPS = {
    "`Scorer`": """
scorer = fidfleet.Scorer(reference, **options)
for _ in range(count // 50):
    scorer.update(grow(torch.randn(50, 3, 8, 8)))
scorer.compute()
""",
    "A live generator": """
sample = lambda batch: grow(batch.noise(3, 8, 8))
fidfleet.score(generator=sample, n=count, reference=reference, **options)
""",
}


def memory(folder: Path) -> None:
    """With a stand-in network of 2,048 features, and a store that keeps them and thumbnails."""
    rows: list[list[object]] = [["Way", "Peak MB for 500", "For 50,000", "Growth", "Seconds"]]
    for name, loop in LOOPS.items():
        runs = []
        for count in (500, 50_000):
            with harness.workspace() as store:
                cache = {"FIDFLEET_CACHE": str(folder)}
                runs.append(run([sys.executable, "-c", SETUP + loop, count, store], cache))
        small, large = (each.megabytes for each in runs)
        rows.append([name, small, large, large - small, runs[1].seconds])
    table("Samples of 256 pixels", rows)


if __name__ == "__main__":
    for part in (speed, memory):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with harness.workspace() as scratch:
                part(scratch)
