"""Fidfleet beside its peers. Compare the ratios of one run, never the times of two.

    python benchmarks/speed.py [--peak GFLOPS] [PART...]

The parts are commands, fleet, distance, extraction and gpu. On two cores all of them take about
45 minutes. The gpu part is skipped without a GPU. Apart from its whole commands, it needs only
the packages that gpu.py does.
"""

import argparse
import contextlib
import importlib.util
import io
import json
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import torch

import harness
from harness import FIDFLEET, GFLOP_PER_IMAGE, KINDS_OF_FILE, run, table, timed

import peers
from fidfleet.admin.gpu_check.rig import Rig, write_seeded_inception
from tools import installed_peers

PARTS = ("commands", "fleet", "distance", "extraction", "gpu")


def score_command(folder: Path, store: object, protocol: str = "tensorflow") -> list[object]:
    sets = [folder / "samples", "--reference", folder / "reference", "--store", store]
    return [
        *FIDFLEET,
        "score",
        *sets,
        "--protocol",
        protocol,
        "--weights",
        folder / "weights.pth",
        "--json",
    ]


def commands(folder: Path, device: str, peak: float, skipped: list[str]) -> harness.Run:
    """Each peer's run is followed by one of ours under its protocol. Returns the last of ours."""
    checkpoints = folder / "torch" / "hub" / "checkpoints"
    checkpoints.mkdir(parents=True)
    shutil.copy(folder / "weights.pth", checkpoints / "pt_inception-2015-12-05-6726825d.pth")
    settings = {"TORCH_HOME": str(folder / "torch"), "FIDFLEET_DEVICE": device}
    counts = [len(list((folder / name).iterdir())) for name in ("samples", "reference")]
    rows = [
        [
            "Peer",
            "Its seconds",
            "Ours",
            "Ratio",
            "Its MB",
            "Ours",
            "Its share of peak",
            "Ours",
            "FID differs by",
        ]
    ]
    for peer in (peer for peer in installed_peers() if peer.name not in skipped):
        theirs = run(
            peer.command(folder / "samples", folder / "reference", folder / "weights.pth", device),
            settings,
        )
        command = score_command(folder, folder / peer.name, peer.protocol)
        ours = run(command, settings)
        fid = json.loads(ours.output)["metrics"]["fid"]["value"]
        shares = [
            f"{sum(counts) / each.seconds * GFLOP_PER_IMAGE / peak:.0%}" for each in (theirs, ours)
        ]
        memory = [round(each.megabytes) for each in (theirs, ours)]
        difference = f"{abs(fid / float(theirs.output.split()[-1]) - 1):.0e}"
        ratio = theirs.seconds / ours.seconds
        rows.append([peer.name, theirs.seconds, ours.seconds, ratio, *memory, *shares, difference])
        table(
            f"Whole commands on {counts[0]:,} + {counts[1]:,} files; peak {peak:.0f} GFLOP/s", rows
        )
    small = ("The same job again", run(command)), ("--help", run([*FIDFLEET, "--help"]))
    table("Start-up", [["Command", "Seconds"], *([name, each.seconds] for name, each in small)])
    return ours


def fleet(folder: Path, alone: harness.Run | None) -> None:
    from cluster import Cluster

    with harness.local_servers(folder) as (redis, s3):
        cluster = Cluster(folder / "cluster", redis, s3)
        del cluster.environment["OMP_NUM_THREADS"], cluster.environment["FIDFLEET_LEASE_SECONDS"]
        try:
            cluster.workers(1)
            spread = run(score_command(folder, cluster.settings["store"]), cluster.environment)
        finally:
            cluster.close()
    alone = alone or run([*score_command(folder, folder / "alone"), "--device", "cpu"])
    header = ["One process, seconds", "One new worker, Redis and S3", "Share of the rate"]
    table(
        "The fleet's cost",
        [header, [alone.seconds, spread.seconds, f"{alone.seconds / spread.seconds:.1%}"]],
    )


def distance() -> None:
    from pytorch_fid.fid_score import calculate_frechet_distance

    import fidfleet
    from fidfleet.metrics import frechet
    from fidfleet_storage.moments import Moments

    random = np.random.RandomState(0)
    mixing = random.randn(2048, 2048) / np.arange(1, 2049)[:, None]
    rows = [np.abs(random.randn(5000, 2048) @ mixing).astype(np.float32) for _ in range(2)]
    a, b = (Moments.of(each).gaussian() for each in rows)
    kept = frechet.Factored.of(b)

    def evaluate(*metrics: str) -> None:
        samples, reference = map(fidfleet.InMemoryFeatures, rows)
        samples.factored, reference.factored = frechet.Factored.of(a), kept
        inputs = fidfleet.MetricInputs(samples, reference, forecast=50_000)
        for name in metrics:
            fidfleet.find_metric(name).evaluate(inputs)

    ways = {
        "pytorch-fid": lambda: calculate_frechet_distance(
            a.mean, a.covariance, b.mean, b.covariance
        ),
        "Ours, reference's factor kept": lambda: frechet.distance(frechet.Factored.of(a), kept),
        "Ours, with the error bar of 5,000 samples": lambda: evaluate("fid"),
        "The same, with a forecast": lambda: evaluate("fid", "fid-forecast"),
    }
    best = np.min([[timed(way) for way in ways.values()] for _ in range(2)], axis=0)
    body = ([name, seconds, best[0] / seconds] for name, seconds in zip(ways, best, strict=True))
    table("The distance at 2,048 features", [["Method", "Seconds", "Ratio"], *body])


def extraction(
    folder: Path, device: str, batch_sizes: list[int], ways: dict[str, tuple[str, bool]]
) -> None:
    """From files to features, with the networks loaded. On a CPU, the best of two runs."""
    folders = {}
    for size, suffix in KINDS_OF_FILE:
        count = 32 if device == "cpu" else 6000 if size <= 256 else 1000
        path = folder / f"{device}-{size}-{suffix}"
        folders[f"{size} px {suffix.upper()}"] = harness.made_up_folder(size, suffix, count, path)

    def rate(extract, images: Path, batch_size: int | None) -> float:
        with contextlib.redirect_stderr(io.StringIO()):  # their progress bars
            return len(list(images.iterdir())) / timed(lambda: extract(images, batch_size))

    smallest, weights = next(iter(folders.values())), folder / "weights.pth"
    rigs = {name: Rig(folder, "tensorflow", weights, device, *way) for name, way in ways.items()}
    tools = {f"fidfleet, {n}": (lambda f, _, r=rig: r.features(f), None) for n, rig in rigs.items()}
    for extract, _ in tools.values():
        rate(extract, smallest, None)
    for peer in installed_peers():
        extract = peer.extractor(weights, device)
        best = max(batch_sizes, key=lambda size: rate(extract, smallest, size))
        for size in [best] if device == "cpu" else [peer.batch_size, best]:
            name = f"{peer.name}, batch {size}" + " (default)" * (size == peer.batch_size)
            tools[name] = extract, size
    rates, runs = {name: [] for name in tools}, range(2 if device == "cpu" else 1)
    for kind, images in folders.items():
        measured = [[rate(e, images, size) for e, size in tools.values()] for _ in runs]
        for name, fastest in zip(tools, np.max(measured, axis=0), strict=True):
            rates[name].append(fastest)
            print(f"{kind}, {name}: {fastest:,.1f}", file=sys.stderr)
    rows = [[name, *values] for name, values in rates.items()]
    ours, theirs = rows[: len(ways)], rows[len(ways) :]
    at_defaults = [row for row in theirs if "default" in row[0]]
    for label, rivals in (("at its defaults", at_defaults), ("at any batch size", theirs)):
        for name, *values in ours if rivals else ():
            ratios = np.divide(values, np.max([row[1:] for row in rivals], axis=0))
            rows.append([f"{name} ÷ the fastest peer {label}", *ratios])
    table(f"Images a second on {device}", [["Tool", *folders], *rows])


def on_gpu(folder: Path, device: str, count: int, skipped: list[str]) -> None:
    folder.mkdir()
    weights = write_seeded_inception(folder / "weights.pth")
    with contextlib.closing(Rig(folder, "tensorflow", weights, device, "auto")) as rig:
        seconds = timed(lambda: rig.dcgan_features(count))
    print(f"{count:,} dcgan samples, from loading to the last stored partial: {seconds:.1f} s")
    extraction(folder, device, [128, 256], {"auto": ("auto", False), "graphs": ("auto", True)})
    if importlib.util.find_spec("typer"):  # which a bare checkout may lack
        for name, files in (("samples", count), ("reference", count // 10)):
            harness.made_up_folder(256, "png", files, folder / name, distinct=997, seed=files)
        commands(folder, device, multiply_rate(device), skipped)


def multiply_rate(device: str = "cpu") -> float:
    matrix = torch.randn(3072, 3072, device=device)
    return 2 * 3072**3 / min(timed(lambda: (matrix @ matrix)[0, 0].item()) for _ in range(8)) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=PARTS)
    parser.add_argument("--count", type=int, default=1000, help="images in each set")
    parser.add_argument("--peak", type=float, help="float32 GFLOP/s; default: a matrix product's")
    parser.add_argument("--skip", action="append", default=[], help="a peer's whole command")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with harness.workspace() as folder:
        if set(options.parts) - {"gpu"}:
            peers.write_standin(harness.real_weights(), folder / "weights.pth")
        if {"commands", "fleet"} & set(options.parts):
            harness.cifar_folder("test", options.count, folder / "samples")
            harness.cifar_folder("train", options.count, folder / "reference")
        alone = None
        if "commands" in options.parts:
            alone = commands(folder, "cpu", options.peak or multiply_rate(), options.skip)
        if "fleet" in options.parts:
            fleet(folder, alone)
        if "distance" in options.parts:
            distance()
        if "extraction" in options.parts:
            extraction(folder, "cpu", [4, 8, 16], {"float32": ("float32", False)})
        if "gpu" in options.parts and torch.cuda.is_available():
            print(torch.cuda.get_device_name())
            on_gpu(folder / "gpu", "cuda", 50_000, options.skip)


if __name__ == "__main__":
    main()
