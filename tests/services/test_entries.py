"""An outsider's entry reads only its own files, is copied, and fails alone."""

import json
import os
from pathlib import Path

import diffusers
import numpy as np
import pytest

import tiny_models
from fidfleet.leaderboard.manifest import read_manifest
from fidfleet_storage.backends.store import open_store
from fidfleet_workers.sources import decode
from fidfleet_workers.sources.container import ImageFile
from making import encoded, named_files, pictures, write_files, write_folder
from oracles import tiny_fid

REFERENCE, PRIVATE, OWN = (pictures(8, seed) for seed in (1, 2, 3))


@pytest.fixture
def submit(command):
    """Submits to a new board, and gives each entry's FID, or else why it has none."""
    np.save("real.npy", REFERENCE)
    allowed = [f"--allow-generator={each}" for each in ("diffusers", "mine:load")]
    assert not command(
        "board", "create", "b", "--reference", "real.npy", "-n", 8, *allowed
    ).returncode

    def run(*arguments):
        command("board", "submit", "b", *arguments)
        entries = json.loads(command("board", "show", "b", "--json").stdout)["entries"]
        assert {entry["state"] for entry in entries} <= {"scored", "failed"}
        return {e["name"]: e["message"] or e["metrics"]["fid"]["value"] for e in entries}

    return run


def fid_of(images):
    return pytest.approx(tiny_fid(images, REFERENCE), rel=1e-5)


def stored_bytes():
    return b"".join(path.read_bytes() for path in Path("store/v1/chunks").iterdir())


def upload(url, images):
    for name, data in named_files(images).items():
        open_store(url).create(name, data)
    return url


def test_a_manifest_reads_nothing_outside_its_folder_unless_that_is_allowed(
    submit, bucket, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_folder(Path("inbox-private"), PRIVATE)
    write_folder(Path("inbox/own/real"), OWN)
    Path("inbox/own/alias").symlink_to("real")
    for name in ("folder", "files"):
        Path("inbox", name).mkdir()
    Path("inbox/folder/images").symlink_to("../../inbox-private")
    Path("inbox/top").symlink_to(tmp_path / "inbox-private")
    for file in Path("inbox-private").iterdir():
        Path("inbox/files", file.name).symlink_to(file.absolute())
    outside = {
        **{name: name for name in ("folder", "files", "top")},
        "parent": "../inbox-private",
        "absolute": tmp_path / "inbox-private",
        "home": "~/inbox-private",
        "pattern": "../inbox-private/**",
        "linked pattern": "fold*/*/*.png",
        "bucket": upload(f"{bucket}/private", PRIVATE),
        "bucket pattern": f"{bucket}/priv*",
    }
    rows = "".join(f"{name},{place}\n" for name, place in (outside | {"own": "own"}).items())
    Path("inbox/entries.csv").write_text(f"name,samples\n{rows}")
    found = submit("--manifest", "inbox/entries.csv", "--allow-source", f"{bucket}/priv")
    assert found.pop("own") == fid_of(OWN)
    assert all("--allow-source" in found[name] for name in outside), found
    assert encoded(PRIVATE[0]) not in stored_bytes()
    allowed = ("--allow-source", "inbox-private", "--allow-source", bucket)
    found = submit("--manifest", "inbox/entries.csv", *allowed)
    assert [found[name] for name in outside] == [fid_of(PRIVATE)] * len(outside)


def test_a_models_links_and_pipes_are_refused(submit, tmp_path):
    write_files(Path("home"), {"credentials": "MY-DUMMY-SECRET"})
    pipeline = diffusers.DDPMPipeline(tiny_models.unet(), diffusers.DDPMScheduler())
    for name, target in {"linked": tmp_path / "home", "piped": "pipe"}.items():
        pipeline.save_pretrained(name)
        Path(name, "notes.txt").symlink_to(target)
    os.mkfifo("piped/pipe")
    for name in ("linked", "piped"):
        found = submit("--name", name, "--generator", "diffusers", "--checkpoint", name)
    assert ("--allow-source" in found["linked"], "pipe" in found["piped"]) == (True, True)
    assert b"MY-DUMMY-SECRET" not in stored_bytes()


def test_an_upload_that_is_itself_a_link_is_refused(submit, tmp_path):
    write_folder(Path("private"), PRIVATE)
    write_folder(Path("inbox/v2"), OWN)
    Path("inbox/entry").symlink_to("../private")
    Path("inbox/latest").symlink_to("v2")
    submit("inbox/latest", "--name", "latest")
    Path("inbox/team").symlink_to("..")
    for typed in ("inbox/entry", "inbox/entry/*.png", "inbox/team/private"):
        found = submit(typed, "--name", "entry")
        assert ("--allow-source" in found["entry"], found["latest"]) == (True, fid_of(OWN))


@pytest.mark.parametrize("is_named", [False, True])
def test_a_reference_and_an_entry_on_s3_are_copied(command, bucket, is_named):
    reference, entry = upload(f"{bucket}/real", REFERENCE), upload(f"{bucket}/entry", OWN)
    lines = [f"reference add real {reference}"] * is_named
    lines += [f"board create s3 --reference {'real' if is_named else reference} -n 8"]
    for line in lines:
        assert command(*line.split()).returncode == 0
    owner = open_store(bucket)
    for key in owner.keys("real/"):
        owner.delete(key)
    submitted = json.loads(command("board", "submit", "s3", entry, "--name", "e", "--json").stdout)
    assert submitted["entries"][0]["metrics"]["fid"]["value"] == fid_of(OWN)
    for key in owner.keys("entry/"):
        owner.delete(key)
    command("gc", "--older-than", "0", "--delete")
    assert command("board", "verify", "s3", "e").returncode == 0


TROUBLED = """import torch
def load(checkpoint, device, trouble):
    if trouble == "package":
        import a_package_that_nobody_has
    if trouble == "loading":
        raise torch.OutOfMemoryError("CUDA out of memory")
    def sample(batch):
        raise MemoryError
    return sample
"""


@pytest.mark.parametrize("on_fleet", [False, True])
def test_an_entry_that_lacks_memory_or_a_package_fails_alone(
    submit, request, tmp_path, monkeypatch, on_fleet
):
    troubles = ("package", "loading", "sampling")
    rows = "".join(f"{each},,mine:load,{each}\n" for each in troubles)
    manifest = f"name,samples,generator,options.trouble\n{rows}good,own\n"
    write_files(Path(), {"mine.py": TROUBLED, "entries.csv": manifest})
    write_folder(Path("own"), OWN)
    if on_fleet:
        cluster = request.getfixturevalue("cluster")
        cluster.environment["FIDFLEET_STORE"] = str(tmp_path / "store")
        cluster.worker("--allow-generator", "mine", folder=tmp_path)
        monkeypatch.setenv("FIDFLEET_BROKER", cluster.settings["broker"])
        monkeypatch.setenv("FIDFLEET_LEASE_SECONDS", "3")
    found = submit("--manifest", "entries.csv")
    assert found["good"] == fid_of(OWN)
    assert "a_package_that_nobody_has" in found["package"]
    assert ["out of memory" in found[name] for name in troubles[1:]] == [True, True]


@pytest.mark.parametrize("unfolding", ["pixels", "padding"])
def test_files_that_unfold_are_decoded_a_few_at_a_time_on_any_number_of_cores(
    monkeypatch, unfolding
):
    monkeypatch.setattr(decode, "_PREFETCH_BYTES", 32 << 20)
    large = encoded(np.zeros((2000, 2000), bool))
    data, opened = large if unfolding == "pixels" else encoded(OWN[0]) + bytes(16 << 20), []
    files = (opened.append(i) or ImageFile(f"{i}.png", data) for i in range(12))
    in_memory = [len(opened) - done for done, _ in enumerate(decode.decode(files, None, 64))]
    assert (len(in_memory), max(in_memory) <= 3) == (12, True)


@pytest.mark.parametrize(
    ("separator", "cell", "meant"),
    [
        (";", "7,5", 7.5),
        (";", "0,125", 0.125),
        (";", "7.5", 7.5),
        (";", "1000", 1000),
        (",", "1.000", 1.0),
        (";", "[1,5]", [1, 5]),
        *((";", cell, None) for cell in ("1.000", "1,000", "1.000,5", "1 000")),
        *((",", cell, None) for cell in ("7,5", "1,000")),
        ("\t", "7,5", None),
    ],
)
def test_a_manifests_number_is_the_one_meant_or_its_row_is_refused(separator, cell, meant):
    rows = [
        ["name", "generator", "options.x"],
        ["odd", "dcgan", f'"{cell}"'],
        ["good", "dcgan", "2"],
    ]
    Path("entries.csv").write_text("\n".join(map(separator.join, rows)))
    entries, refused = read_manifest(Path("entries.csv"))
    assert [entry.source.options["x"] for entry in entries] == (
        [2] if meant is None else [meant, 2]
    )
    if meant is None:
        assert f"{cell!r} could be read in two ways, as options.x" in str(
            refused["entries.csv line 2"]
        )
