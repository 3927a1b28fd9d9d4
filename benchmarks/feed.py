"""How fast images reach the network, beside an earlier commit of this repository.

    python benchmarks/feed.py --against COMMIT [PART...]

The parts are decode, whole, lock and s3, which take about ten minutes together. The network is a
trivial stand-in. The commits take turns, and all figures but the lock's are the best of three.
"""

import argparse
import json
import os
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

import harness

from commits import Commits

PARTS = "decode", "whole", "lock", "s3"
PILLOW_LOOP = """
import sys, pathlib, numpy, PIL.Image
for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    numpy.asarray(PIL.Image.open(path).convert("RGB"))
"""
# These run under either commit, and so use only what both have.
READ_AND_DECODE = """
import json, sys, time, psutil
from fidfleet.config.option_sets import SCORE
from fidfleet.plan.job import plan_job
from fidfleet.plan.stager import open_stager
from fidfleet_workers.sources.decode import decode

spec = SCORE.parse(dict(samples=sys.argv[1], reference=sys.argv[2], protocol="tiny"))
with open_stager(spec.run, False) as stager:
    start = time.process_time()
    images = plan_job(spec, stager).samples
    planned, wall = time.process_time(), time.perf_counter()
    psutil.cpu_percent()
    for shard in () if sys.argv[3:] else images.shards:
        for batch in decode(stager.inputs.images(images, shard), None, 2):
            pass
    end = time.process_time()
    seconds = end - planned, end - start, time.perf_counter() - wall
    print(json.dumps([images.count / each for each in seconds] + [psutil.cpu_percent()]))
"""
RELAY = """
import sys, relay
server = relay.Relay(int(sys.argv[1]))
server.delay = 0.02
print(server.url, flush=True)
sys.stdin.read()
"""


class Feeds(Commits):
    def __init__(self, against: str, folder: Path) -> None:
        super().__init__(against, folder)
        self.reference = harness.made_up_folder(32, "png", 16, folder / "reference")

    def rates(self, source: object) -> np.ndarray:
        """For each commit: images a CPU second without and with planning, a second, and load."""
        command = sys.executable, "-c", READ_AND_DECODE, source, self.reference
        runs = [[json.loads(self.run(r, *command).output) for r in self.roots] for _ in range(3)]
        return np.max(runs, axis=0)

    def score(self, source: Path) -> list[object]:
        options = "--reference", self.reference, "--protocol", "tiny", "--json"
        return [*harness.FIDFLEET, "score", source, *options]


def files(folder: Path, size: int, suffix: str, count: int) -> Path:
    path = folder / f"{size}-{suffix}-{count}"
    return (
        path if path.exists() else harness.made_up_folder(size, suffix, count, path, distinct=251)
    )


def array(folder: Path, count: int) -> Path:
    if not (path := folder / f"{count}.npz").exists():
        pixels = np.stack([Image.open(each) for each in files(folder, 256, "png", 16).iterdir()])
        np.savez(path, pixels[np.random.RandomState(0).randint(16, size=count)])
    return path


def inputs(folder: Path, count: int) -> dict[str, Path]:
    kinds = {"PNG": "png", "JPEG": "jpg"}
    found = {name: files(folder, 256, suffix, count) for name, suffix in kinds.items()}
    return found | {"npz": array(folder, count)}


def decoding(commits: Feeds) -> None:
    rows = [["Input", "Earlier", "Now", "Ratio", "With hashing: earlier", "Now", "Ratio"]]
    for name, source in inputs(commits.folder, 3000).items():
        (a, a_all, *_), (b, b_all, *_) = commits.rates(source)
        rows.append([name, round(a), round(b), b / a, round(a_all), round(b_all), b_all / a_all])
    harness.table("Reading and decoding 256-pixel images, for each CPU second", rows)


def whole(commits: Feeds) -> None:
    rows = [["PNG files", "Pillow loop", "Earlier", "Now", "Now ÷ Pillow"]]
    for size, count in ((256, 2000), (256, 10_000), (32, 50_000)):
        source = files(commits.folder, size, "png", count)
        runs = [(harness.ROOT, sys.executable, "-c", PILLOW_LOOP, source)]
        runs += [(root, *commits.score(source)) for root in commits.roots]
        best = np.min([[commits.run(*each).cpu for each in runs] for _ in range(3)], axis=0)
        rows.append([f"{count:,} of {size} px", *best, best[2] / best[0]])
    harness.table("CPU seconds of a whole `fidfleet score`", rows)


def lock(commits: Feeds) -> None:
    """Time a small and a large job, and take the slope. It needs Linux and a C compiler."""
    timer, log, counts = commits.folder / "timer.so", commits.folder / "seconds", (1000, 11_000)
    source = Path(__file__).with_name("lock_time.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", timer, source], check=True)

    def seconds(root: Path, command: list[object]) -> float:
        commits.run(root, "env", f"LD_PRELOAD={timer}", f"LOCK_TIME_FILE={log}", *command)
        return float(log.read_text())

    def stage(source: Path) -> list[object]:
        return [sys.executable, "-c", READ_AND_DECODE, source, commits.reference]

    def planning(source: Path) -> list[object]:
        return [*stage(source), "only plan"]

    def slope(root: Path, command: Callable[[Path], list[object]], name: str) -> float:
        spent = seconds(root, command(large[name])) - seconds(root, command(small[name]))
        return 1e3 * spent / (counts[1] - counts[0])

    small, large = (inputs(commits.folder, count) for count in counts)
    rows = [["Input", "Reading and decoding: earlier", "Now", "A whole score: earlier", "Now"]]
    for name in small:
        found = [slope(root, stage, name) - slope(root, planning, name) for root in commits.roots]
        found += [slope(root, commits.score, name) for root in commits.roots]
        rows.append([name, *(f"{each:.3f}" for each in found)])
    harness.table("Milliseconds under Python's lock for each 256-pixel image", rows)


@contextmanager
def slow_s3(folder: Path) -> Iterator[tuple[object, str]]:
    """Yield a store for uploads and the bucket's URL. New processes wait 20 ms for each request."""
    from fidfleet_storage.backends.s3 import S3Store

    with harness.local_servers(folder) as (_, s3):
        os.environ.update(s3.environment)
        store, command = S3Store(f"s3://{s3.bucket}"), [sys.executable, "-c", RELAY, str(s3.port)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as relay:
            os.environ["AWS_ENDPOINT_URL"] = relay.stdout.readline().decode().strip()
            yield store, store.url


def on_s3(commits: Feeds) -> None:
    folder = commits.folder
    rows = [["Input", "Earlier", "Now", "Ratio", "Our CPU, ms an image", "Cores busy"]]
    with tarfile.open(folder / "set.tar", "w", dereference=True) as archive:
        archive.add(files(folder, 256, "jpg", 3000), "set")
    with slow_s3(folder) as (store, url):
        with ThreadPoolExecutor(8) as pool:
            paths = files(folder, 32, "png", 4000).iterdir()
            list(pool.map(lambda p: store.replace(f"small/{p.name}", p.read_bytes()), paths))
        for path in (folder / "set.tar", array(folder, 3000)):
            store.create(path.name, path.read_bytes())
        kinds = {"32 px PNG files": "small", "A tar of JPEG": "set.tar", "An npz": "3000.npz"}
        for name, key in kinds.items():
            (_, _, a, _), (cpu, _, b, busy) = commits.rates(f"{url}/{key}")
            rows.append([name, round(a), round(b), b / a, 1e3 / cpu, f"{busy:.0f}%"])
    harness.table("Images a second from S3, with 20 ms added to each request", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS)
    parser.add_argument("--against", required=True, help="a commit of release 0.5.0 or later")
    arguments = parser.parse_args()
    with harness.workspace() as folder:
        commits = Feeds(arguments.against, folder)
        for part in arguments.parts:
            dict(zip(PARTS, (decoding, whole, lock, on_s3), strict=True))[part](commits)
