"""What the progress lines say, on a clock that the test sets."""

from types import SimpleNamespace

import pytest

from fidfleet import progress


@pytest.fixture
def lines(monkeypatch, capsys):
    """Runs one stage with reports of (second, images done), and gives the lines that it logged."""

    def run(counts, reports):
        clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
        monkeypatch.setattr(progress, "time", clock)
        shown = progress.Progress(True)
        with shown.stage("Scoring", *counts):
            for clock.now, done in reports:
                shown.advance_to(done)
        return capsys.readouterr().err.splitlines()

    return run


@pytest.mark.parametrize("reused", [0, 50_000])
def test_reused_images_and_loading_count_toward_nothing(lines, reused):
    reports = [(100, reused), (200, reused + 100), (220, reused + 300)]
    assert lines((reused + 1000, reused), reports) == [
        "Scoring: 0/1,000 images",
        "Scoring: 100/1,000 images",
        "Scoring: 300/1,000 images, 10.0/s, 0:01:10 left",
    ]


def test_what_a_fleet_did_before_it_was_followed_is_not_in_the_rate(lines):
    assert lines([1000], [(0, 800), (20, 820)]) == [
        "Scoring: 820/1,000 images, 1.0/s, 0:03:00 left"
    ]


def test_a_damaged_shard_or_an_empty_stage_shows_no_negative_count(lines):
    assert lines([1000, 900], [(20, 850)]) == ["Scoring: 0/100 images"]
    assert lines([900, 900], [(20, 900)]) == ["Scoring: no images left to compute"]
