"""Times what users call, through the command and Python, beside an earlier commit.

    python benchmarks/calls.py --against COMMIT [--count N ...] [PART...]

The parts are forms and analyses, which use a stand-in network of 2,048 features so that all else
shows, and protocols, which uses real networks on a fiftieth of each count. Python's time is that of
a call in a process that has scored before. The default counts take 20 minutes on two cores.
"""

import argparse
import shlex
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
import pyarrow.parquet
import torch
from PIL import Image

import harness

import peers
from commits import Commits
from fidfleet_workers.generators.dcgan import DCGAN

IN_PYTHON = """
import sys, time, numpy, fidfleet
pixels = numpy.random.RandomState(0).randint(0, 256, (2, 9, 8, 8, 3), numpy.uint8)
fidfleet.score(pixels[0], reference=pixels[1], protocol="tiny", progress=False)
start = time.perf_counter()
eval(sys.argv[1])
print(time.perf_counter() - start)
"""

Call = tuple[str, str, str | None, bool]
"""A name, the command, the same in Python, and whether it needs the earlier calls' store."""


def score(title: str, shares_store: bool = False, **options: object) -> Call:
    options = {"reference": "real.npy", "protocol": "wide"} | options
    words = (
        str(value) if key == "samples" else f"{'-n' if key == 'n' else f'--{key}'} {value}"
        for key, value in options.items()
    )
    return title, f"score {' '.join(words)}", f"fidfleet.score(**{options})", shares_store


def write_inputs(folder: Path, count: int) -> None:
    """64-pixel images, in each form."""
    paths = sorted(harness.made_up_folder(64, "png", count, folder / "png", count).iterdir())
    pixels = np.stack([Image.open(path) for path in paths])
    for suffix in ("jpg", "webp"):
        harness.made_up_folder(64, suffix, count, folder / suffix, distinct=997)
    for kind in ("zip", "tar"):
        shutil.make_archive(str(folder / "set"), kind, folder / "png")
    table = pyarrow.table({"image": [{"bytes": path.read_bytes()} for path in paths]})
    pyarrow.parquet.write_table(table, folder / "set.parquet", row_group_size=100)
    np.savez(folder / "set.npz", pixels)
    np.save(folder / "floats.npy", pixels.transpose(0, 3, 1, 2).astype(np.float32) / 255)
    with h5py.File(folder / "set.h5", "w") as file:
        file.create_dataset("images", data=pixels, chunks=(50, 64, 64, 3))
    np.save(folder / "real.npy", pixels[:, ::-2, ::2] // 2 + 60)
    torch.save(DCGAN(8, 4).state_dict(), folder / "dcgan.pt")


def forms(count: int) -> Iterator[Call]:
    for name in "png jpg webp set.zip set.tar set.parquet set.npz floats.npy set.h5".split():  # noqa: SIM905
        yield score(name, samples=name)
    yield score("png, --prepare", samples="png", prepare="adm:48")
    yield score("dcgan", generator="dcgan", checkpoint="dcgan.pt", n=count)


def analyses(count: int) -> Iterator[Call]:
    yield score("A first score", True, samples="png", name="a")
    yield score("The same again", True, samples="png")
    yield score("Other samples", True, samples="jpg", name="b")
    for metric in ("kid", "precision,recall", "copies", "fid-inf", "mind"):
        yield score(f"Adding {metric}", True, samples="png", metrics=metric)
    yield "compare", "compare a b", "fidfleet.compare('a', 'b')", True
    yield "report", "report a --out a.html", None, True
    yield "reference add", "reference add real set.zip --protocol wide", None, False
    yield (
        "board create",
        f"board create b --reference real.npy -n {count} --protocol wide",
        None,
        True,
    )
    yield "board submit", "board submit b set.tar --name entry", None, True


def protocols(count: int) -> Iterator[Call]:
    from huggingface_hub import hf_hub_download

    sets = dict(samples="png", n=max(count // 50, 10), reference="few.npy")
    for name in ("tensorflow", "pytorch-fid", "clean-fid", "torchmetrics"):
        yield score(name, **sets, protocol=name, weights="2015.pth")
    yield score("torchvision", **sets, protocol="torchvision")
    small = hf_hub_download("facebook/dinov2-small", "model.safetensors")
    yield score("dinov2 (small)", **sets, protocol="dinov2", weights=small)
    yield score("With is and sfid", **sets, protocol="torchvision", metrics="is,sfid")


def measure(commits: Commits, calls: Iterator[Call]) -> Iterator[list[object]]:
    yield ["Call", "Command: earlier", "Now", "Ratio", "Python: earlier", "Now", "Ratio"]
    for name, command, python, shares_store in calls:
        ways = {"command": [*harness.FIDFLEET, *shlex.split(command)]}
        ways |= {"python": [sys.executable, "-c", IN_PYTHON, python]} if python else {}
        row: list[object] = [name]
        for way, words in ways.items():
            seconds = []
            for root in commits.roots:
                (commits.folder / "a.html").unlink(missing_ok=True)
                done = commits.run(root, *words, store=way if shares_store else "new")
                seconds.append(float(done.output.split()[-1]) if way == "python" else done.seconds)
            row += [*seconds, seconds[0] / seconds[1]]
            for store in commits.folder.glob("store-?-new"):
                shutil.rmtree(store)
        yield row


if __name__ == "__main__":
    parts = {each.__name__: each for each in (forms, analyses, protocols)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--against", required=True, help="a commit of release 0.5.0 or later")
    parser.add_argument("--count", type=int, nargs="+", default=[300, 5000])
    arguments = parser.parse_args()
    for count in arguments.count:
        with harness.workspace() as folder:
            commits = Commits(arguments.against, folder)
            write_inputs(folder, count)
            np.save(folder / "few.npy", np.load(folder / "real.npy")[:10])
            peers.write_standin(harness.real_weights(), folder / "2015.pth")
            for part in arguments.parts:
                rows = list(measure(commits, parts[part](count)))
                harness.table(f"Seconds: {part}, {count:,} images in each set", rows)
