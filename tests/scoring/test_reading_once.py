"""Images are scored while they are hashed, and neither they nor their partials are read twice."""

import errno
import os
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest

import fidfleet
from fidfleet import BadInput
from fidfleet.plan import files
from fidfleet.results import row_spool
from fidfleet_storage.backends.local import LocalStore
from fidfleet_workers.shard.runner import ShardRunner
from fidfleet_workers.sources import local_shard
from making import encoded, pictures, write_folder
from scoring import REFERENCE, SAMPLES, assert_refused, assert_scores_as


@pytest.fixture
def events(monkeypatch):
    """The name of each PNG file as it is opened, and "shard" as one begins to be computed."""
    log, open_, compute = [], os.open, ShardRunner.compute

    def opening(path, *rest, **options):
        log.extend([Path(path).name] * str(path).endswith(".png"))
        return open_(path, *rest, **options)

    monkeypatch.setattr(os, "open", opening)
    monkeypatch.setattr(ShardRunner, "compute", lambda *a: log.append("shard") or compute(*a))
    return log


def test_each_file_is_read_once_and_scoring_starts_before_the_last(tmp_path, events):
    assert_scores_as(write_folder(tmp_path / "set", SAMPLES), SAMPLES)
    assert Counter(events) == {"shard": 7} | {f"{i:04d}.png": 1 for i in range(21)}
    assert events.index("shard") < events.index("0020.png")


@pytest.mark.parametrize("count", [None, 150])
def test_an_npz_is_read_once_and_its_crc_is_still_checked(count):
    images = pictures(200, 0, 128, 128)
    np.savez("set.npz", images)
    fidfleet.score(SAMPLES, reference=REFERENCE)  # so that no import is counted
    before = psutil.Process().io_counters().read_chars
    fidfleet.score("set.npz", reference=REFERENCE, n=count, shard_size=50, thumbnails=False)
    assert count or psutil.Process().io_counters().read_chars - before < 1.2 * images.nbytes
    damaged = bytearray(Path("set.npz").read_bytes())
    damaged[-5000] ^= 1
    Path("set.npz").write_bytes(damaged)
    assert_refused("set.npz", "does not match its CRC", n=count)


def test_an_array_reaches_the_network_uncopied(monkeypatch):
    images, shared, decode = pictures(20, 0, 128, 128), [], ShardRunner._decode

    def watching(*arguments):
        for run in decode(*arguments):
            shared.extend([np.shares_memory(run.numpy(), images)] * len(run))
            yield run

    monkeypatch.setattr(ShardRunner, "_decode", watching)
    assert_scores_as(images, images)
    assert sum(shared) == 20


def test_files_past_the_memory_limit_are_read_again_and_checked(tmp_path, monkeypatch, events):
    monkeypatch.setattr(local_shard, "MAX_HELD_BYTES", 3.5 * len(encoded(SAMPLES[0])))
    assert_scores_as(folder := write_folder(tmp_path / "set", SAMPLES), SAMPLES)
    assert [events.count(f"{i:04d}.png") for i in range(8)] == [1] * 3 + [2] * 5
    compute = ShardRunner.compute

    def overwriting(*arguments):
        (folder / "0005.png").write_bytes(encoded(SAMPLES[0]))
        return compute(*arguments)

    monkeypatch.setattr(ShardRunner, "compute", overwriting)
    for options in ({"store": "other"}, {"recompute": True}):
        write_folder(folder, SAMPLES)
        assert_refused(folder, "changed while it was being scored", **options)


def test_a_bad_request_is_refused_before_any_image_is_read(tmp_path, events):
    folder = write_folder(tmp_path / "set", SAMPLES)
    for options in (dict(reference="nowhere"), dict(reference=REFERENCE[:3], metrics="recall")):
        with pytest.raises(BadInput):
            fidfleet.score(folder, **options)
    assert events == []


@pytest.mark.parametrize("disk", ["not needed", "used", "full"])
def test_the_reduce_reads_each_partial_once(monkeypatch, disk):
    reads, get = Counter(), LocalStore.get

    def counting(self, key):
        reads[key] += "/partial-" in key
        return get(self, key)

    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(LocalStore, "get", counting)
    if disk != "not needed":
        monkeypatch.setattr(row_spool, "_IN_MEMORY_BYTES", 3000)
    if disk == "full":
        monkeypatch.setattr(tempfile.SpooledTemporaryFile, "rollover", full)
    result = assert_scores_as(SAMPLES, SAMPLES, metrics="kid,precision,fid-inf")
    assert (len(+reads), max(reads.values()) == 1) == (7, disk != "full")
    other = fidfleet.score(SAMPLES, reference=REFERENCE, metrics="kid", store="other")
    assert result.metrics["kid"].value == pytest.approx(other.metrics["kid"].value, rel=1e-4)


def test_a_slow_job_is_checked_and_recorded_after_its_first_shard(tmp_path, monkeypatch, events):
    monkeypatch.setattr(files, "_LONG_SECONDS", 0)
    monkeypatch.setattr(files, "_NEGLIGIBLE_SHARE", 1e9)
    folder = write_folder(tmp_path / "set", SAMPLES)
    dark = write_folder(tmp_path / "dark", REFERENCE[..., 0].astype(np.uint16))
    with pytest.raises(BadInput, match="nearly black"):
        fidfleet.score(folder, reference=dark, shard_size=8)
    assert events.count("shard") == 1
    assert assert_scores_as(folder, SAMPLES).shards.reused == 1


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_a_job_that_stops_before_it_has_an_id_resumes(monkeypatch, capsys, shown, error):
    compute = ShardRunner.compute

    def stopping(self, work, *rest):
        if work.shard.start:
            raise error("stopped")
        return compute(self, work, *rest)

    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(ShardRunner, "compute", stopping)
        assert_scores_as(SAMPLES, SAMPLES)
    if error is KeyboardInterrupt:
        assert "the same command resumes" in capsys.readouterr().err
    else:
        assert [job["state"] for job in shown("list")["jobs"]] == ["failed"]
    assert assert_scores_as(SAMPLES, SAMPLES).shards.reused == 1
