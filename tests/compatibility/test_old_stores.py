"""What each released format stored still opens, whole. write_store.py says what is in them."""

import tarfile
from pathlib import Path

import pytest

import fidfleet
from fidfleet_storage import FORMAT
from making import pictures
from oracles import tiny_fid

EXPECTED = pytest.approx(tiny_fid(pictures(8), pictures(12, seed=1)), rel=1e-5)


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_an_old_store_opens(shown, version):
    with tarfile.open(Path(__file__).with_name(f"format-{version}.tar.xz")) as archive:
        archive.extractall(filter="data")

    jobs = [shown(f"status {path.name}") for path in Path("store/v1/jobs").iterdir()]
    assert sorted(job["state"] for job in jobs) == ["done", "done", "done", "failed"]
    (entry,) = shown("board show board")["entries"]
    assert (entry["name"], entry["metrics"]["fid"]["value"]) == ("kept", EXPECTED)
    assert len(shown("board history board")["events"]) == 3
    assert shown("board verify board kept")["verified"]
    assert shown("board publish board --out site")["files"] == 5
    assert shown(f"report {entry['job']}")["left_out"].keys() == {"counts"}
    assert [point["step"] for point in shown("nightly history run")["points"]] == [5, 6]
    assert shown("status")["nightly"][0]["last"]["scored"] == 1
    for reference in ("real", "theirs"):
        result = fidfleet.score(pictures(8), reference=reference)
        assert (result.fid, result.shards.computed) == (EXPECTED, 0)
    assert (
        fidfleet.score(pictures(8), reference="real", protocol="tiny-other").reference.count == 12
    )
    assert shown("gc --older-than 0 --delete --compact")["kinds"]["scatter matrices"]["objects"]
    assert "scatter matrices" not in shown("store usage")["kinds"]
    assert shown("board verify board kept")["verified"]
