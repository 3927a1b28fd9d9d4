"""Leaderboards."""

import csv
import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import guides
from cluster import until
from fidfleet import BadInput
from fidfleet.config.specs import FileSpec
from fidfleet.leaderboard.board import Board
from fidfleet.leaderboard.entry import About, Entry
from fidfleet.leaderboard.manifest import read_manifest
from fidfleet.leaderboard.submission import _record
from fidfleet.results.finished import find_job
from fidfleet_storage.backends.local import LocalStore
from fidfleet_storage.backends.store import open_store
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.moments import total_moments
from fidfleet_storage.records.boards import EntryEvent
from fidfleet_storage.records.result import MetricValue, Result
from fidfleet_storage.repositories.outputs import encode_partial, read_output
from fidfleet_workers.generators.dcgan import DCGAN
from making import pictures, write_files, write_folder
from oracles import tiny_fid

REFERENCE = pictures(120, seed=1, height=16, width=16)
MARKUP = "=HYPERLINK(1) <img src=x onerror=alert(1)> | *b* </script>"


def dimmed(contrast, seed=0, count=60):
    """The less contrast, the further from the reference."""
    return ((pictures(count, seed + 10, 16, 16) - 128.0) * contrast + 128).astype(np.uint8)


def saved(name, images):
    np.save(f"{name}.npy", images)
    return f"{name}.npy"


@pytest.fixture
def board(command):
    """Runs a board command, expects an exit status, and returns its JSON."""

    def run(action, *arguments, status=0):
        done = command("board", action, "b", *arguments, *["--json"] * (action != "withdraw"))
        assert done.returncode == status, done.stderr + done.stdout
        return json.loads(done.stdout) if done.stdout else done.stderr

    run(
        "create",
        "--reference",
        saved("real", REFERENCE),
        "-n",
        60,
        "--resolution",
        16,
        "--shard-size",
        20,
    )
    return run


def test_twenty_entries_at_once_on_a_fleet(cluster):
    create = f"board create b --reference {saved('real', REFERENCE)} -n 60 --shard-size 60 --json"
    cluster.start(*create.split()).result()
    contrasts = {f"model {i}": 0.06 + 0.04 * i for i in range(16)}
    entries = {
        name: dimmed(contrast, seed) for seed, (name, contrast) in enumerate(contrasts.items())
    }
    entries |= {"draw 1": dimmed(1, 50), "draw 2": dimmed(1, 51), "thief": REFERENCE[30:90]}
    rows = [f"{name},{saved(name, images)}" for name, images in entries.items()]
    rows.insert(
        9, f"broken,{write_files(write_folder(Path('broken'), dimmed(1)), {'0007.png': b''})}"
    )
    for half in range(2):
        Path(f"{half}.csv").write_text("\n".join(["name,samples", *rows[half::2]]))
    workers = cluster.workers(2)
    submitters = [
        cluster.start("board", "submit", "b", "--manifest", f"{half}.csv") for half in range(2)
    ]
    assert [process.wait() for process in submitters] == [0, 1]

    shown = {
        e["name"]: e for e in cluster.start("board", "show", "b", "--json").result()["entries"]
    }
    honest = sorted(entries.keys() - {"thief"}, key=lambda name: tiny_fid(entries[name], REFERENCE))
    assert [(name, shown[name]["rank"]) for name in list(shown)[:18]] == list(
        zip(honest, range(1, 19), strict=True)
    )
    assert (
        shown["draw 1"]["rank_range"][0]
        <= shown["draw 2"]["rank"]
        <= shown["draw 1"]["rank_range"][1]
    )
    assert shown["draw 1"]["tied_with"]
    assert shown["model 0"]["rank_range"][0] > shown["draw 1"]["rank_range"][1]
    assert {name: e["flags"] for name, e in shown.items() if e["flags"]} == {"thief": ["copies"]}
    assert (shown["thief"]["rank"], shown["broken"]["rank"], shown["broken"]["state"]) == (
        None,
        None,
        "failed",
    )
    assert "0007.png" in shown["broken"]["message"]
    until(lambda: not cluster.fleet().busy)
    log = [json.loads(line) for worker in workers for line in worker.said().splitlines()]
    started = [entry["shard"] for entry in log if entry["message"] == "Started"]
    reference = Board.open(cluster.workspace.store, "b").rules.reference
    assert [started.count(shard.id) for shard in reference.shards] == [1, 1]


def test_the_rules_hold(board):
    assert "cannot change" in board("create", "--reference", "real.npy", "-n", 9, status=2)
    assert "fewer than the 60" in board(
        "submit", saved("few", dimmed(1, count=59)), "--name", "a", status=2
    )
    assert "does not take" in board(
        "submit", "--generator", "scripted:load", "--name", "a", status=2
    )
    assert "https://" in board(
        "submit", "real.npy", "--name", "a", "--link", "javascript:alert(1)", status=2
    )
    np.savez("stats.npz", mu=np.zeros(64), sigma=np.eye(64))
    assert "no images" in board("submit", "stats.npz", "--name", "a", status=2)
    (wrong,) = board("submit", saved("small", pictures(60)), "--name", "a", status=1)["entries"]
    assert (wrong["state"], wrong["rank"], wrong["flags"]) == ("failed", None, [])
    assert "10x12" in wrong["message"]


def test_too_many_samples_are_drawn_from_and_their_statistics_ignored(board):
    dull_first = np.concatenate([dimmed(0.1), dimmed(1, count=600)])
    np.savez("sorted.npz", dull_first, mu=np.zeros(64), sigma=np.eye(64))
    (entry,) = board("submit", "sorted.npz", "--name", "a")["entries"]
    assert entry["metrics"]["fid"]["value"] < tiny_fid(dull_first[:60], REFERENCE) / 2


def test_a_name_is_held_until_it_is_withdrawn_and_history_stays(board):
    board("submit", saved("one", dimmed(0.5)), "--name", "Café")
    board("submit", "one.npy", "--name", "Café")
    assert "taken" in board("submit", saved("two", dimmed(0.9)), "--name", "CAFE\u0301 ", status=2)
    assert "does not exist" in board("submit", "typo.npy", "--name", "Café", status=2)
    assert [entry["rank"] for entry in board("show")["entries"]] == [1]
    board("withdraw", "café")
    assert board("show")["entries"] == []
    board("submit", "two.npy", "--name", "Café")
    assert [event["kind"] for event in board("history")["events"]] == [
        "submitted",
        "withdrawn",
        "submitted",
    ]


def test_of_simultaneous_claims_on_a_name_exactly_one_stands(board, tmp_path):
    opened = Board.open(LocalStore(tmp_path / "store"), "b")
    events = [EntryEvent("submitted", f"name {i % 4}", i, f"job{i}") for i in range(16)]
    with ThreadPoolExecutor(16) as pool:
        accepted = [
            e
            for e, won in zip(events, pool.map(lambda e: _record(opened, e), events), strict=True)
            if won
        ]
    assert {entry["job"] for entry in board("show")["entries"]} == {event.job for event in accepted}
    assert len(accepted) == 4


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.csv", 'name,samples,team\n"a, b",x.npy,7\n'),
        (
            "m.csv",
            "\ufeffEntries of May;;\r\n\r\n Name ;SAMPLES;Team;\r\n;;\r\na, b; x.npy ;7;\r\n",
        ),
        ("m.tsv", "samples\tname\tlink\tteam\nx.npy\ta, b\t\t7"),
        ("m.csv", 'NAME,Contact,SAMPLES,TEAM\n"a, b",ignored,x.npy,7\n'),
        ("m.toml", '[[entry]]\nname = "a, b"\nsamples = "x.npy"\nteam = 7\n'),
    ],
)
def test_manifests_as_people_save_them(tmp_path, name, text):
    folder = write_files(tmp_path / "in", {name: text})
    assert read_manifest(folder / name) == (
        [Entry(About("a, b", team="7"), FileSpec(source=str(folder / "x.npy")))],
        {},
    )


def test_a_mistyped_column_is_refused_and_a_row_that_is_no_entry_is_named(tmp_path):
    write_files(tmp_path, {"a.csv": "name,chekpoint\nx,y", "b.csv": "name,samples\n👩‍🔬,y\nTotal,"})
    with pytest.raises(BadInput, match="Did you mean 'checkpoint'"):
        read_manifest(tmp_path / "a.csv")
    entries, malformed = read_manifest(tmp_path / "b.csv")
    assert [entry.about.name for entry in entries] == ["👩‍🔬"]
    assert ["b.csv line 3: give either" in str(error) for error in malformed.values()] == [True]


def test_keys_keep_their_case_and_a_sheets_own_columns_do_not_matter(tmp_path):
    header = "Name,Generator,Checkpoint,Options.numSteps,Checkpoint step,Sample size,Line"
    write_files(tmp_path, {"a.csv": f"{header}\nx,dcgan,g.pt,3,900,50000,2"})
    (entry,), malformed = read_manifest(tmp_path / "a.csv")
    assert (entry.source.options, malformed) == ({"numSteps": 3}, {})


def test_one_bad_row_does_not_stop_the_rest(board, bucket):
    Path("m.csv").write_text(
        f"name,samples\n,real.npy\ngone,s3://bad name/x.npy\nx,y,z\ngood,{saved('good', dimmed(1))}"
    )
    shown = board("submit", "--manifest", "m.csv", status=1)
    assert set(shown["refused"]) == {"m.csv line 2", "gone", "m.csv line 4"}
    assert [(entry["name"], entry["rank"]) for entry in shown["entries"]] == [("good", 1)]


def test_verify_finds_altered_features_and_an_altered_score(board, tmp_path):
    job = board("submit", saved("one", dimmed(0.5)), "--name", "a")["entries"][0]["job"]
    Path("one.npy").unlink()
    honest = board("verify", "a")
    assert (honest["verified"], len(honest["checks"]), "cannot prove" in honest["note"]) == (
        True,
        4,
        True,
    )

    store = LocalStore(tmp_path / "store")
    result = documents.read(store, keys.result(job), Result)
    store.delete(keys.result(job))
    documents.write(
        store, keys.result(job), replace(result, metrics={"fid": MetricValue(result.fid * 0.999)})
    )
    assert [check["passed"] for check in board("verify", "a", status=3)["checks"]] == [
        True,
        True,
        True,
        False,
    ]

    planned = find_job(store, job)
    shard, partial = planned.samples.shards[1].id, planned.sample_outputs[0]
    stored = read_output(store, shard, partial)
    store.delete(key := keys.output(shard, partial))
    store.create(
        key,
        encode_partial(key, stored.rows * 1.05, total_moments([stored.packed]), stored.provenance),
    )
    assert [check["passed"] for check in board("verify", "a", status=3)["checks"]][:3] == [
        True,
        False,
        True,
    ]


@pytest.fixture
def site(board, tmp_path, monkeypatch):
    board(
        "submit",
        tmp_path / saved("one", dimmed(0.4)),
        "--name",
        MARKUP,
        "--team",
        "@all",
        "--notes",
        MARKUP,
    )
    board(
        "submit", saved("two", dimmed(1)), "--name", "zebra", "--link", 'https://example.org/?a="b'
    )
    board("submit", saved("copy", REFERENCE[:60]), "--name", "copier")
    board("submit", tmp_path / "gone.npy", "--name", "broken", status=2)
    for output in tmp_path.rglob("*.h5"):  # neither show nor publish may need them
        output.unlink()
    board("publish", "--out", "site")
    return tmp_path / "site"


def test_a_site_gives_away_no_paths_or_reference_images_and_keeps_names_as_text(
    site, board, tmp_path
):
    texts = {path.relative_to(site).as_posix(): path.read_text() for path in site.rglob("*.*")}
    assert len(texts) == 7
    assert not any(secret in text for text in texts.values() for secret in (str(tmp_path), ".npy"))
    assert not any("<img src=x" in text for name, text in texts.items() if name.endswith(".html"))
    rows = list(csv.DictReader(texts["leaderboard.csv"].splitlines()))
    assert (rows[1]["name"], rows[1]["team"]) == (f"'{MARKUP}", "'@all")
    assert json.loads(texts["leaderboard.json"])["entries"][1]["name"] == MARKUP
    (line,) = [line for line in texts["leaderboard.md"].splitlines() if "HYPERLINK" in line]
    assert re.sub(r"\\.", "", line).count("|") == 8
    assert not set(re.sub(r"\\.", "", line)) & set("<>*")

    def grids(folder):
        (page,) = [
            p.read_text() for p in folder.glob("entries/*") if "copier against" in p.read_text()
        ]
        return page.count('class="tiles"')

    board("publish", "--out", "open", "--with-reference-images", "--with-sources")
    assert (grids(site), grids(tmp_path / "open")) == (0, 1)
    assert "gone.npy" in Path("open/index.html").read_text()
    board("withdraw", "zebra")
    board("publish", "--out", "site")
    assert len(list(site.glob("entries/*"))) == 2
    write_files(Path("blog"), {"index.html": "mine"})
    assert "another site" in board("publish", "--out", "blog", status=2)


def test_the_site_works_in_a_browser_and_in_a_bucket(site, page, board, bucket, s3_server):
    surprises = []
    for event in ("dialog", "pageerror"):
        page.on(event, lambda what: surprises.append(what))
    page.goto((site / "index.html").as_uri())

    def names():
        return page.locator("#board tbody td:nth-child(2)").evaluate_all(
            "cells => cells.map(c => c.firstChild.textContent.trim())"
        )

    assert names() == ["zebra", MARKUP, "copier", "broken"]
    page.get_by_role("button", name="FID").click()
    assert names() == ["copier", "zebra", MARKUP, "broken"]
    page.get_by_role("button", name="FID").click()
    assert names() == [MARKUP, "zebra", "copier", "broken"]
    page.get_by_role("button", name="Name").click()
    assert names()[1:] == ["broken", "copier", "zebra"]
    assert (
        page.get_by_role("link", name="(link)").get_attribute("href") == 'https://example.org/?a="b'
    )
    page.set_viewport_size({"width": 375, "height": 700})
    page.get_by_role("link", name=MARKUP).click()
    assert page.locator("h1").inner_text() == f"{MARKUP} against the reference"
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 5
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    page.get_by_role("link", name="Leaderboard").click()
    assert (page.title(), surprises) == ("b leaderboard", [])
    assert page.evaluate("document.documentElement.scrollWidth") == 375

    for _ in range(2):
        board("publish", "--out", bucket)
    assert open_store(bucket).get("index.html") == (site / "index.html").read_bytes()
    key = f"{bucket.split('/', 3)[3]}/index.html"
    assert s3_server.client.head_object(Bucket=s3_server.bucket, Key=key)["ContentType"].startswith(
        "text/html"
    )


def test_the_guide(command):
    write_folder(Path("celeba"), pictures(40, 1, 64, 64))
    write_folder(Path("samples"), pictures(40, 2, 64, 64))
    saved("glow", pictures(40, 3, 64, 64))
    torch.save(DCGAN(4, 2).state_dict(), "generator.pt")
    Path("entries.csv").write_text(guides.blocks("docs/leaderboards.md", "csv")[0])
    steps = guides.commands("docs/leaderboards.md")
    for arguments in steps:
        done = command(*("30" if word == "50000" else word for word in arguments))
        assert done.returncode == 0, (arguments, done.stderr, done.stdout)
    assert {arguments[1] for arguments in steps} >= {
        "create",
        "submit",
        "show",
        "publish",
        "verify",
        "withdraw",
    }
    assert Path("site/index.html").exists()
