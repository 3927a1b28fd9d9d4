"""Peak memory against the size of a job, with stand-ins for the network.

python benchmarks/memory.py [samples] [npz] [checkpoint] [neighbours]
"""

import sys
import zipfile
from pathlib import Path

import numpy as np

import harness
from harness import FIDFLEET, run, table

from fidfleet_storage.blobs.attachments import hash_file


def score(folder: Path, *arguments: object) -> harness.Run:
    reference = folder / "reference.npy"
    np.save(reference, np.random.RandomState(0).randint(0, 256, (3000, 8, 8, 3), np.uint8))
    with harness.workspace() as store:
        settings = ["--reference", reference, "--store", store, "--device", "cpu"]
        return run([*FIDFLEET, "score", *arguments, *settings])


def samples(folder: Path) -> None:
    options = "--generator", "scripted:load", "--protocol", "wide", "--batch-size", 50
    runs = {count: score(folder, *options, "-n", count) for count in (5000, 50_000)}
    rows = (
        [n, r.seconds, r.megabytes, f"{r.megabytes / runs[5000].megabytes - 1:+.1%}"]
        for n, r in runs.items()
    )
    table("FID at 2,048 features", [["Samples", "Seconds", "Peak MB", "Growth"], *rows])


def npz(folder: Path) -> None:
    rows: list[list[object]] = [["Unpacked GB", "Compressed", "Seconds", "Peak MB"]]
    block = (
        np.random.RandomState(0)
        .randint(0, 2, (100, 256, 256, 3), np.uint8)
        .repeat(4, 2)[:, :, :256]
    )
    for compressed in (False, True):
        for blocks in (1, 51, 102):
            method = zipfile.ZIP_DEFLATED if compressed else zipfile.ZIP_STORED
            with (
                zipfile.ZipFile(folder / "set.npz", "w", method, compresslevel=1) as archive,
                archive.open("arr_0.npy", "w", force_zip64=True) as entry,
            ):
                shape = (100 * blocks, *block.shape[1:])
                np.lib.format.write_array_header_1_0(
                    entry, {"descr": "|u1", "fortran_order": False, "shape": shape}
                )
                for index in range(blocks):  # distinct, or equal shards would be computed once
                    entry.write((block + np.uint8(index)).tobytes())
            done = score(folder, folder / "set.npz", "--protocol", "tiny")
            rows.append([blocks * block.nbytes / 1e9, compressed, done.seconds, done.megabytes])
    table("An npz of 256-pixel images", rows)


def checkpoint(folder: Path) -> None:
    """One process uploads it, and another takes it into its cache as a worker would."""
    with (folder / "large.pt").open("wb") as file:
        for index in range(330):  # chunks of 16 MiB, all different and mostly holes
            file.seek(index << 24)
            file.write(index.to_bytes(4))
        file.truncate(330 << 24)
    start = (
        "import sys, pathlib; from fidfleet.plan.stager import open_stager; "
        "from fidfleet_storage.records.sets import Attachment; "
        "from fidfleet.config.specs import RunSpec; "
        "run = RunSpec(store='s3://fidfleet/large', cache=pathlib.Path(sys.argv[1]))\n"
        "with open_stager(run) as stager: "
    )
    upload = "print(stager.attach(sys.argv[2]).sha256); stager.stage()"
    download = "stager.inputs.attachment(Attachment(sys.argv[2], 'large.pt')).__enter__()"
    with harness.local_servers(folder) as (_, s3):
        up = run(
            [sys.executable, "-c", start + upload, folder / "a", folder / "large.pt"],
            s3.environment,
        )
        down = run(
            [sys.executable, "-c", start + download, folder / "b", up.output], s3.environment
        )
    assert hash_file(Path(down.output)) == up.output
    rows = (
        [name, each.seconds, each.megabytes] for name, each in (("Upload", up), ("Download", down))
    )
    table("A checkpoint of 5.5 GB through S3", [["Step", "Seconds", "Peak MB"], *rows])


def neighbours(folder: Path) -> None:
    code = (
        "import numpy as np, fidfleet; "
        "rows = np.random.default_rng(0).standard_normal((2, 50_000, 2048), np.float32); "
        "inputs = fidfleet.MetricInputs(*map(fidfleet.InMemoryFeatures, rows), 'cpu'); "
        "print(fidfleet.find_metric('precision').evaluate(inputs))"
    )
    done = run([sys.executable, "-c", code])
    rows = [["Seconds", "Peak MB"], [done.seconds, done.megabytes]]
    table("Precision, recall, density and coverage of 50,000 × 50,000 features", rows)


if __name__ == "__main__":
    for part in (samples, npz, checkpoint, neighbours):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with harness.workspace() as scratch:
                part(scratch)
