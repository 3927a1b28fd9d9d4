"""What the benchmarks share. Importing it makes a bare checkout importable."""

import os
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
_FOLDERS = [
    str(ROOT / name) for name in ("orchestrator", "workers", "storage", "tests/support", "deploy")
]
sys.path[:0] = _FOLDERS
os.environ["PYTHONPATH"] = os.pathsep.join([*_FOLDERS, *filter(None, [os.getenv("PYTHONPATH")])])

FIDFLEET = [sys.executable, "-m", "fidfleet"]
CIFAR = Path(os.environ.get("FIDFLEET_TEST_DATA", ROOT.parent / "shared" / "data"))
GFLOP_PER_IMAGE = 11.42
KINDS_OF_FILE = ((32, "png"), (256, "png"), (256, "jpg"), (1024, "png"), (1024, "jpg"))


@dataclass(frozen=True)
class Run:
    seconds: float
    megabytes: float  # the peak resident size of its largest process
    output: str


def run(command: Sequence[object], environment: Mapping[str, str] | None = None) -> Run:
    # Linux counts a parent's peak memory toward its child's, so a small parent stands between.
    measure = (
        "import resource, subprocess, sys, time; start = time.perf_counter(); "
        "subprocess.run(sys.argv[1:], check=True); "
        "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    done = subprocess.run(
        [sys.executable, "-c", measure, *map(str, command)],
        env=os.environ | dict(environment or {}),
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])
    output, _, figures = done.stdout.rstrip().rpartition("\n")
    seconds, kilobytes = map(float, figures.split())
    return Run(seconds, kilobytes / 1024, output)


def timed(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def table(title: str, rows: Iterable[Sequence[object]]) -> None:
    """Markdown, with the first row as its header."""
    header, *body = ([f"{c:,.2f}" if isinstance(c, float) else str(c) for c in row] for row in rows)
    lines = (f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))
    print(f"\n{title}\n", *lines, sep="\n", flush=True)


@contextmanager
def workspace() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="fidfleet-benchmark-") as folder:
        yield Path(folder)


def cifar_folder(split: str, count: int, folder: Path) -> Path:
    """The first `count / 10` images of each class, side by side, as pytorch-fid needs them."""
    folder.mkdir()
    with zipfile.ZipFile(CIFAR / f"cifar10-{split}-5k.zip") as archive:
        for name in archive.namelist():
            if name.endswith(".jpg") and int(name[-8:-4]) < count // 10:
                (folder / name.replace("/", "-")).write_bytes(archive.read(name))
    return folder


def made_up_folder(
    size: int, suffix: str, count: int, folder: Path, distinct: int = 16, seed: int = 0
) -> Path:
    """Smooth shapes with grain, which compress about as photographs do. The rest are links.

    A shard that repeats another is computed only once, so a large set needs a prime `distinct`.
    """

    def write(index: int) -> None:
        random = np.random.RandomState([size, seed, index])
        shapes = Image.fromarray(random.randint(0, 256, (12, 12, 3), np.uint8)).resize((size, size))
        grainy = np.asarray(shapes) + random.normal(0, 3, (size, size, 3))
        Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(paths[index], quality=92)

    folder.mkdir()
    paths = [folder / f"{index:06d}.{suffix}" for index in range(count)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(min(count, distinct))))
    for index in range(distinct, count):
        os.link(paths[index % distinct], paths[index])
    return folder


def real_weights() -> Path:
    """Torchvision's, from the user's cache."""
    from fidfleet.config.option_sets import RUN
    from fidfleet.workspace import Workspace
    from fidfleet_workers.networks.protocols import find_protocol
    from fidfleet_workers.networks.weights import find_weights

    with workspace() as folder:
        inputs = Workspace(RUN.parse({"store": folder})).inputs
        return find_weights(find_protocol("torchvision").pin(), inputs)


@contextmanager
def local_servers(folder: Path) -> Iterator[tuple]:
    import servers

    redis, s3 = servers.Redis(folder / "redis"), servers.S3(folder / "s3")
    try:
        redis.start()
        s3.start()
        yield redis, s3
    finally:
        redis.kill()
        s3.kill()
