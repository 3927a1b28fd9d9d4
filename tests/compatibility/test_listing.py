"""Jobs of earlier releases have no labels, and are listed all the same."""

import os
import tarfile
from pathlib import Path

import pytest

import fidfleet
from fidfleet_storage.backends.local import LocalStore
from making import pictures
from oracles import tiny_fid


def test_every_job_of_release_0_1_0_is_listed_as_status_shows_it(release, shown, monkeypatch):
    def refuse(store, key, data=None):
        raise fidfleet.FidfleetError("The store is read-only.")

    for method in ("create", "delete"):
        monkeypatch.setattr(LocalStore, method, refuse)
    jobs = shown("list --all")["jobs"]
    assert {job["job"] for job in jobs} == set(os.listdir("store/v1/jobs"))
    assert {"done", "superseded"} <= {job["state"] for job in jobs}
    for job in jobs:
        status = shown(f"status {job['job']}")
        assert (job["state"], job["time"]) == (status["state"], status["time"])
        assert job["metrics"] == (status["metrics"] if job["state"] == "done" else {})


def test_old_jobs_take_their_place_by_time_and_can_be_named(shown):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(filter="data")
    jobs = {job["kind"]: job for job in shown("list --state done")["jobs"]}
    expected = tiny_fid(pictures(8), pictures(12, seed=1))
    assert jobs["board"]["metrics"]["fid"]["value"] == pytest.approx(expected, rel=1e-5)
    assert [job["message"] for job in shown("list --state failed")["jobs"]] == ["Broken."]

    new = fidfleet.score(pictures(8, seed=5), reference="real")
    later, earlier = jobs["board"]["job"], jobs["reference"]["job"]
    for job, moment in ((later, new.time + 60), (earlier, 86_400)):
        for path in Path("store/v1/jobs", job).iterdir():
            os.utime(path, (moment, moment))
    order = [job["job"] for job in shown("list")["jobs"]]
    assert (order[0], order[1], order[-1]) == (later, new.job, earlier)

    again = dict(samples=pictures(12, seed=1), reference="real", shard_size=8)
    assert fidfleet.score(**again).time == 86_400
    assert fidfleet.score(**again, name="old").job == fidfleet.status("old").job == earlier
