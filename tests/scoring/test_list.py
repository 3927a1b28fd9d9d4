"""`fidfleet list`: its filters, its tables, and what it costs."""

import csv
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import fidfleet
import guides
from fidfleet.results.finished import find_job
from fidfleet_storage.backends.store import open_store
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.records.job import Submission
from fidfleet_storage.records.result import Result
from fidfleet_storage.repositories.joblog import JobLog
from making import pictures, write_folder
from many_jobs import copy_job, counted_requests
from oracles import tiny_fid

REFERENCE = pictures(30, seed=1)
AWKWARD = r"=cmd|_a_ *b* 5% & #1 $x$ {y} ~z^ \input <b> [l](u) `c` --"


def score(seed=0, **options):
    return fidfleet.score(pictures(8, seed), **{"reference": REFERENCE} | options)


@pytest.fixture
def listed(shown):
    return lambda options="": [each["job"] for each in shown(f"list {options}")["jobs"]]


def markdown_rows(path):
    """The text of each cell, as a Markdown parser reads it. Any markup in one fails the test."""
    rows = []
    for token in MarkdownIt().enable(["table", "strikethrough"]).parse(Path(path).read_text()):
        if token.type == "tr_open":
            rows.append([])
        elif token.type == "inline":
            assert {child.type for child in token.children} <= {"text"}
            rows[-1].append("".join(child.content for child in token.children))
    return [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]


def test_filters(command, shown, listed):
    a = score(0, name="run-7", tags={"step": 1, "lr": 0.0001, "ema": True}).job
    b = score(2, name="run-7", tags={"step": 10, "v": "1.10"}).job
    between = datetime.now(UTC)
    c, d = score(3, name="run-70").job, score(4).job
    assert listed() == [d, c, b, a]
    assert listed("--name run-7") == listed("--name run-?") == [b, a]
    assert listed("--name run-*") == [c, b, a]
    assert listed("--tag step=1") == listed("--tag lr=1e-4 --tag ema=True") == [a]
    assert listed("--tag v=1.1") == listed("--tag step=10 --tag ema=true") == []
    assert listed(f"--since {between.isoformat()}") == [d, c]
    assert listed("--since 1h") == listed("--since yesterday") == [d, c, b, a]
    assert listed(f"--since {(between + timedelta(days=2)).date()}") == []
    assert (listed("--limit 2"), shown("list --limit 2")["more"]) == ([d, c], True)
    assert not shown("list --limit 4")["more"]
    assert "--all" in command("list", "--limit", 2).stderr
    assert "no such job" in command("list", "--name", "other").stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--since soon", "--since: write it as"),
        ("--tag step", "--tag: write each as KEY=VALUE"),
        ("--state good", "--state: .*'done'"),
        ("--limit 0", "--limit"),
        ("--limit 2 --all", "not both"),
        ("--out a.xlsx", "must end in .csv"),
        ("--out missing/a.csv", "Cannot write"),
    ],
)
def test_bad_options(command, options, message):
    done = command("list", *options.split())
    assert done.returncode == 2 and re.search(message, done.stderr)


def test_text_stays_text_and_digits_are_even(command):
    score(0, name=AWKWARD, tags={AWKWARD[1:]: "@sum(1)"})
    score(2, name="[plain]", metrics="kid")
    fids = [tiny_fid(pictures(8, seed), REFERENCE) for seed in (2, 0)]
    assert command("list", "--out", "t.csv", "--out", "t.md", "--out", "t.tex").returncode == 0

    rows = list(csv.DictReader(Path("t.csv").read_text().splitlines()))
    assert (rows[1]["name"], rows[1][f"tags.{AWKWARD[1:]}"]) == (f"'{AWKWARD}", "'@sum(1)")
    assert [float(row["fid"]) for row in rows] == pytest.approx(fids, rel=1e-5)
    assert all(float(row["fid_low"]) < float(row["fid"]) < float(row["fid_high"]) for row in rows)

    rows = markdown_rows("t.md")
    assert (rows[1]["Name"], rows[1][AWKWARD[1:]]) == (AWKWARD, "@sum(1)")
    latex = Path("t.tex").read_text()
    for row, fid in zip(rows, fids, strict=True):
        figures = row["FID [95% interval]"]
        assert re.fullmatch(rf"{fid:.2f} \[\d+\.\d\d, \d+\.\d\d\]", figures) and figures in latex
    assert "\n{}[plain] &" in latex
    assert (
        r"=cmd\textbar{}\_a\_ *b* 5\% \& \#1 \$x\$ \{y\} \textasciitilde{}z\textasciicircum{} "
        r"\textbackslash{}input \textless{}b\textgreater{} [l](u) \textasciigrave{}c"
        r"\textasciigrave{} -{}- &"
    ) in latex


def test_a_table_shows_what_does_not_compare(command):
    score()
    score(reference=pictures(30, seed=9))  # with the same label and count
    score(n=6)
    score(protocol="tiny-other,tiny")
    command("list", "--out", "t.md")
    other_protocol, fewer, other_reference, first = markdown_rows("t.md")
    assert (first["Protocol"], other_protocol["Protocol"]) == ("tiny", "tiny-other")
    assert other_protocol["tiny/FID [95% interval]"] == first["FID [95% interval]"]
    assert (first["Sample count"], fewer["Sample count"]) == ("8", "6")
    assert other_reference["Reference"] != first["Reference"] == fewer["Reference"]


def test_a_superseded_score_is_never_listed_or_exported(command, shown, listed):
    old = score(metrics="kid")
    new = score(recompute=True, reference=pictures(30, seed=9))
    _, found = shown("list")["jobs"]
    assert (found["job"], found["state"], found["metrics"]) == (old.job, "superseded", {})
    assert (listed("--state done"), listed("--state superseded")) == ([new.job], [old.job])
    command("list", "--out", "t.csv", "--out", "t.md", "--out", "t.tex")
    for text in (command("list").stdout, *(path.read_text() for path in Path().glob("t.*"))):
        assert "superseded" in text and f"{old.fid:.2f}" not in text and str(old.fid) not in text


def test_a_damaged_record_hides_no_other_job(command, shown):
    a, b = score(0, name="a", tags={"long": "x" * 500, "longer": "x" * 500}), score(2, name="b")
    Path("store", keys.result(b.job)).write_text("{")
    next(Path("store", keys.labels(a.job)).iterdir()).write_text("{")
    Path("store", keys.JOBS, ".DS_Store").touch()
    second, first = shown("list")["jobs"]
    assert (second["name"], second["state"], second["metrics"]) == ("b", "unreadable", {})
    assert (first["job"], first["name"], first["state"]) == (a.job, None, "done")
    assert "fidfleet store check" in " ".join(command("list").stdout.split())


def test_the_states_of_jobs_on_a_fleet(shown):
    job, log = score(name="x").job, JobLog(open_store("store"))
    log.store.delete(keys.result(job))
    log.record_local_failure(job, "Here.")
    round_ = log.open(job, Submission(0, "default", 0, 60, None, 0))

    def state():
        (found,) = shown("list")["jobs"]
        assert found["state"] == shown("status x")["state"]
        return found["state"]

    assert state() == "running"
    log.close(round_)
    assert shown("retry x")["state"] == "running"
    assert shown("cancel x")["state"] == state() == "cancelled"


def test_the_cost_on_s3_is_the_pages_of_keys_and_a_read_for_each_job_shown(
    shown, bucket, s3_server
):
    first, local, store = score().job, open_store("store"), open_store(bucket)
    records = find_job(local, first), documents.read(local, keys.result(first), Result)
    old = copy_job(store, *records, range(160), labelled=False)
    new = copy_job(store, *records, range(200, 360), labelled=True)

    def cost(line):
        with counted_requests(s3_server) as requests:
            found = shown(f"{line} --store {bucket}")
        assert all(request.startswith("GET") for request in requests)
        return found, len(requests)

    pages = 2 + 1 + 1  # of the 1,120 keys of jobs, of open rounds, and of faults
    found, requests = cost("list")
    assert (len(found["jobs"]), found["more"], requests) == (50, True, pages + 50)
    assert {each["job"] for each in found["jobs"]} <= set(new[-60:])  # four were written at once
    found, requests = cost("list --name run-2 --tag step=203")
    assert ([each["job"] for each in found["jobs"]], requests) == ([new[3]], pages + 1)
    assert {each["job"] for each in cost("list --all")[0]["jobs"]} == {*old, *new}


def test_the_manuals_commands(command):
    for seed, name in enumerate(["real", "samples"]):
        write_folder(Path(name), pictures(8, seed))
    fidfleet.score(pictures(8, 2), reference="real", name="baseline")
    for words in guides.commands("docs/results.md"):
        assert command(*words).returncode == 0, words
    assert "run-7" in Path("scores.tex").read_text()
