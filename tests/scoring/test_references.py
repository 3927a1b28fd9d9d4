"""Named references, and statistics from other tools."""

import json
import shutil

import numpy as np
import pytest

import fidfleet
from fidfleet import BadInput
from making import pictures
from oracles import tiny_features, tiny_fid

SAMPLES, REFERENCE = pictures(21), pictures(30, seed=1)
EXPECTED = pytest.approx(tiny_fid(SAMPLES, REFERENCE), rel=1e-5)


def statistics(images):
    features = tiny_features(images)
    return {"mu": features.mean(0), "sigma": np.cov(features.T)}


def test_a_named_reference_never_needs_its_files_again(command, real):
    assert command("reference", "add", "faces", real).returncode == 0
    shutil.rmtree(real)
    result = fidfleet.score(SAMPLES, reference="faces")
    assert (result.fid, result.reference.label, result.shards.reused) == (EXPECTED, "faces", 1)
    other = fidfleet.score(SAMPLES, reference="faces", protocol="tiny-other")
    assert other.fid == fidfleet.score(SAMPLES, reference=REFERENCE, protocol="tiny-other").fid
    (listed,) = json.loads(command("reference", "list", "--json").stdout)["references"]
    assert (listed["name"], listed["count"]) == ("faces", 30)


def test_a_name_keeps_its_meaning_until_it_is_removed(command, real):
    assert command("reference", "add", "faces", real).returncode == 0
    assert command("reference", "add", "faces", real).returncode == 0
    assert "exists" in command("reference", "add", "faces", real, "--count", 9).stderr
    assert command("reference", "remove", "faces").returncode == 0
    assert command("reference", "add", "faces", real, "--count", 9).returncode == 0
    assert command("reference", "add", "../up", real).returncode == 2


def test_pytorch_fid_reads_an_export(command, real):
    from pytorch_fid.fid_score import compute_statistics_of_path

    command("reference", "add", "faces", real)
    assert command("reference", "export", "faces", "--out", "faces.npz").returncode == 0
    mean, covariance = compute_statistics_of_path("faces.npz", None, 1, 64, "cpu")
    np.testing.assert_allclose(mean, statistics(REFERENCE)["mu"], atol=1e-6)
    np.testing.assert_allclose(covariance, statistics(REFERENCE)["sigma"], atol=1e-6)
    assert "exists" in command("reference", "export", "faces", "--out", "faces.npz").stderr


def test_an_export_knows_its_protocol(command, real):
    command("reference", "add", "faces", real)
    command("reference", "export", "faces", "--out", "faces.npz")
    assert fidfleet.score(SAMPLES, reference="faces.npz").fid == EXPECTED
    with pytest.raises(BadInput, match=r"made with one protocol \(tiny, float32"):
        fidfleet.score(SAMPLES, reference="faces.npz", protocol="tiny-other")


def test_statistics_need_their_protocol_named_and_mix_with_no_other(command):
    np.savez("stats.npz", **statistics(REFERENCE))
    with pytest.raises(BadInput, match="which protocol"):
        fidfleet.score(SAMPLES, reference="stats.npz")
    assert "which protocol" in command("reference", "import", "theirs", "stats.npz").stderr
    result = fidfleet.score(SAMPLES, reference="stats.npz", protocol="tiny")
    assert (result.fid, result.reference.count) == (EXPECTED, None)
    assert (
        command("reference", "import", "theirs", "stats.npz", "--protocol", "tiny").returncode == 0
    )
    assert fidfleet.score(SAMPLES, reference="theirs").fid == EXPECTED
    with pytest.raises(BadInput, match="cannot be combined"):
        fidfleet.score(SAMPLES, reference="theirs", protocol="tiny-other")


def test_a_reference_batch_is_scored_by_its_statistics_and_a_sample_batch_by_its_images():
    np.savez("batch.npz", SAMPLES, **statistics(REFERENCE))
    result = fidfleet.score("batch.npz", reference="batch.npz", protocol="tiny")
    assert result.fid == EXPECTED
    assert any("stored statistics" in note for note in result.notes)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"mu": np.zeros(5), "sigma": np.eye(5)}, "5 features"),
        ({"sigma": np.eye(5)}, "shape"),
        ({"mu": np.full(64, np.nan)}, "NaN"),
        ({"sigma": -np.eye(64)}, "not a covariance"),
        ({"sigma": np.tri(64)}, "not a covariance"),
    ],
)
def test_bad_statistics_are_refused_before_any_work(tmp_path, change, said):
    np.savez("stats.npz", **statistics(REFERENCE) | change)
    with pytest.raises(BadInput, match=said):
        fidfleet.score(SAMPLES, reference="stats.npz", protocol="tiny")
    assert not list(tmp_path.rglob("*.h5"))


def test_singular_statistics_in_float32_are_accepted():
    np.savez("stats.npz", **{k: v.astype(np.float32) for k, v in statistics(REFERENCE).items()})
    result = fidfleet.score(SAMPLES, reference="stats.npz", protocol="tiny")
    assert result.fid == pytest.approx(tiny_fid(SAMPLES, REFERENCE), rel=1e-3)


def test_export_refuses_statistics_of_another_protocol_than_the_settings_name(command, monkeypatch):
    np.savez("stats.npz", mu=np.zeros(64), sigma=np.eye(64))
    command("reference", "import", "st", "stats.npz", "--protocol", "tiny")
    monkeypatch.setenv("FIDFLEET_PROTOCOL", "tensorflow")
    assert "and no other" in command("reference", "export", "st", "--out", "a.npz").stderr
    monkeypatch.delenv("FIDFLEET_PROTOCOL")
    assert command("reference", "export", "st", "--out", "a.npz").returncode == 0
