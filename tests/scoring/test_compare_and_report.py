import json
import re
from pathlib import Path

import numpy as np
import pytest

import fidfleet
from fidfleet import BadInput
from making import pictures, write_folder

REFERENCE = pictures(150, seed=1)


def generated(shift=0.3, **request):
    defaults = dict(generator="scripted:load", options={"shift": shift}, n=400, reference=REFERENCE)
    return fidfleet.score(**defaults | request)


def test_pairing_sees_a_small_difference_that_is_lost_without_it(command):
    base, worse = generated(), generated(0.305)
    paired = json.loads(command("compare", base.job, worse.job, "--json").stdout)
    assert (paired["verdict"], paired["paired"]) == ("a", True)
    assert paired["difference"] == pytest.approx(base.fid - worse.fid)
    assert paired["interval"][1] < 0
    assert fidfleet.compare(worse, base).verdict == "b"
    other_noise = generated(0.305, seed=1)
    unpaired = fidfleet.compare(base, other_noise)
    assert (unpaired.verdict, unpaired.paired) == ("tie", False)
    assert unpaired.stderr == pytest.approx(
        np.hypot(*(r.metrics["fid"].stderr for r in (base, other_noise)))
    )
    assert "tie" in command("compare", base.job, base.job).stdout


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"protocol": "tiny-other"}, "protocol differs"),
        ({"reference": REFERENCE[:99]}, "reference differs"),
        ({"n": 399}, r"sample count differs \(400 against 399\)"),
    ],
)
def test_jobs_that_cannot_be_compared_are_refused_by_name(change, said):
    with pytest.raises(BadInput, match=said):
        fidfleet.compare(generated(), generated(**change))


def test_differing_prompts_labels_and_resolution_are_pointed_out():
    Path("prompts.txt").write_text("a cat")
    other = generated(prompts="prompts.txt", classes=3, prepare="adm:16", shard_size=77)
    notes = fidfleet.compare(generated(), other).notes
    assert [note.split()[1] for note in notes] == ["prompts", "labels", "resolution"]


def test_lost_features_are_reported_and_mended_by_scoring_again(tmp_path):
    jobs = generated(), generated(0.5)
    for partial in tmp_path.rglob("partial*"):
        partial.unlink()
    with pytest.raises(BadInput, match="score command again"):
        fidfleet.compare(*jobs)
    assert fidfleet.compare(generated(), generated(0.5)).verdict == "a"


def sections_with_pictures(page):
    return re.findall(r'<section id="(\w+)">(?:(?!</section>).)*<img', page, re.DOTALL)


def test_a_report_is_one_page_with_every_part_and_inert_names(command, tmp_path):
    folder = write_folder(tmp_path / "<script>x", [*pictures(40), *REFERENCE[:4]])
    result = fidfleet.score(folder, reference=REFERENCE)
    assert command("report", result.job, "--out", "page.html").returncode == 0
    page = Path("page.html").read_text()
    assert sections_with_pictures(page) == [
        "samples",
        "worst",
        "pairs",
        "components",
        "counts",
        "copies",
    ]
    assert f"FID {result.fid:.2f}" in page
    assert "9.09% of the samples are near-copies of the 150" in page
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', page))
    assert "<script>" not in page + result._repr_html_()
    assert f"{result.fid:.3f}" in result._repr_html_()
    assert command("report", result.job, "--features", "2,64").returncode == 2


def test_a_part_that_the_data_cannot_give_is_left_out_with_a_reason(command):
    np.savez("stats.npz", mu=np.zeros(64), sigma=np.eye(64))
    result = fidfleet.score(pictures(9), reference="stats.npz", protocol="tiny", thumbnails=False)
    command("report", result.job)
    page = Path("report.html").read_text()
    assert sections_with_pictures(page) == ["components"]
    assert all(reason in page for reason in ("--no-thumbnails", "stored statistics", "from 20 to"))


def test_figures_show_the_chosen_features():
    result = fidfleet.score(pictures(40), reference=REFERENCE)
    figures = fidfleet.figures(result, features=[7, 9])
    assert set(figures) == {"pairs", "components", "counts"}
    real, fake = (points.get_offsets() for points in figures["pairs"].axes[1].collections)
    for shown, rows in zip((fake, real), fidfleet.features(result), strict=True):
        np.testing.assert_array_equal(shown, rows[:, [7, 9]])
