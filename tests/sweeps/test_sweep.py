"""Sweeps in one process."""

import csv
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import fidfleet
import guides
import tiny_models
import tunable
from cluster import Process, until
from fidfleet import BadInput
from fidfleet.config.option_sets import RUN, SCORE
from fidfleet.plan.job import plan_job
from fidfleet.plan.stager import open_stager
from fidfleet.run.local_executor import open_runner
from making import write_files

SHARED = dict(generator="tunable:load", reference="real.npy", n=1600, shard_size=100)
LINE = "sweep --generator tunable:load --reference real.npy -n 1600 --shard-size 100"


@pytest.fixture(autouse=True)
def noted(tmp_path, monkeypatch, isolated):
    """Returns what the generator has noted in a file, without the process ids."""
    np.save("real.npy", tunable.real_images())
    monkeypatch.setenv("SCRIPT", str(tmp_path))

    def lines(name):
        text = Path(name).read_text() if Path(name).exists() else ""
        return [line.split()[1:] for line in text.splitlines()]

    return lines


def sweep(**request):
    return fidfleet.sweep(**SHARED | request)


def test_it_finds_what_scoring_every_cell_finds_from_far_fewer_samples(noted):
    grid = {"shift": [-0.2, 0, 0.2], "scale": np.array([0.6, 1.0, 1.6])}
    found = sweep(grid=grid)
    assert found.best.options == {"shift": 0, "scale": 1.0}
    batches = noted("batches")
    assert sum(int(size) for _, size, _ in batches) == found.samples < 9 * 1600 / 3
    assert max(Counter(map(tuple, batches)).values()) == 1  # no sample is made twice
    assert len(noted("loads")) == 1
    assert found.samples + found.samples_saved == 9 * 1600
    assert not [note for note in found.notes if "edge" in note]
    direct = fidfleet.score(**SHARED, options=found.best.options)
    assert (direct.job, direct.metrics, direct.shards.computed) == (
        found.best.job,
        found.best.metrics,
        0,
    )
    every = sweep(grid=grid, exhaustive=True)
    assert {cell.samples for cell in every.cells} == {1600}
    assert min(every.cells, key=lambda cell: cell.metrics["fid"].value) == found.best
    for early, late in zip(found.cells, every.cells, strict=True):
        if early.samples < 1600:
            forecast = early.metrics["fid-forecast"]
            assert late.metrics["fid"].value == pytest.approx(
                forecast.value, abs=4 * forecast.stderr
            )
            assert late.score.value == pytest.approx(early.score.value, abs=4 * early.score.stderr)


def test_a_wider_grid_makes_only_the_new_samples_even_after_gc(noted, command):
    first = sweep(grid={"shift": [0.2, 0.4]}, confirm=True)
    assert "0.2 is the lowest shift" in first.notes[0]
    again = fidfleet.score(**SHARED, options={"shift": 0.2}, seed=1)
    assert (first.confirmation.job, again.shards.computed) == (again.job, 0)
    Path("batches").unlink()
    for partial in Path("store").rglob("partial*"):
        partial.unlink()
    assert sweep(grid={"shift": [0.2, 0.4]}).best == first.best and not noted("batches")
    assert sweep(grid={"shift": [-0.2, 0, 0.2, 0.4]}).best.options == {"shift": 0}
    assert {line[2].split(",")[2] for line in noted("batches")} == {"-0.2", "0"}


def test_a_killed_sweep_resumes(noted, shown, tmp_path):
    line = f"{LINE} --grid shift=0,0.3"
    Path("hold-800").touch()
    process = Process(line.split(), tmp_path, tmp_path / "log", {})
    try:
        until(lambda: "800" in [first for first, _, _ in noted("batches")])
    finally:
        process.kill()
        process.communicate()
    Path("hold-800").unlink()
    Path("batches").unlink()
    assert shown(line)["best"]["samples"] == 1600
    assert int(noted("batches")[0][0]) in (700, 800)  # the last shard may not have been stored


def test_checkpoints_load_once_a_round_and_broken_or_repeated_ones_are_listed(noted, shown):
    texts = {"step-1.txt": "0.6", "step-2.txt": "junk", "step-10.txt": "0.1", "latest.txt": "0.1"}
    write_files(Path("run"), texts)
    found = shown(f"{LINE} --checkpoint run/*.txt --checkpoint gone.txt --grid shift=-0.1,0.2")
    assert (found["best"]["checkpoint"], found["best"]["options"]) == (
        "run/step-10.txt",
        {"shift": -0.1},
    )
    by_name = {Path(cell["checkpoint"]).stem: cell for cell in reversed(found["cells"])}
    assert "junk" in by_name["step-2"]["message"] and "gone.txt" in by_name["gone"]["message"]
    assert by_name["latest"]["message"] == "The same as run/step-10.txt shift=-0.1."
    assert Counter(cell["outcome"] for cell in found["cells"])["failed"] == 4
    assert noted("loads") == [["0.6"], ["0.1"]]
    assert fidfleet.status(by_name["step-2"]["job"]).state == "failed"


def test_an_option_of_load_loads_again_and_a_late_failure_hands_on_the_win(noted):
    assert sweep(grid={"gain": [1, 2], "shift": [0, 0.3]}).best.options == {"gain": 1, "shift": 0}
    assert len(noted("loads")) == 3  # each gain, and then the winner's
    found = sweep(grid={"nan_from": [900, 1600], "shift": [0.0, 0.3]}, tolerance=0)
    assert found.best.options == {"nan_from": 1600, "shift": 0.0}


def test_a_budget_caps_the_samples(noted):
    found = sweep(grid={"shift": [-0.004, -0.002, 0.002, 0.004]}, tolerance=0, budget=2100)
    assert sum(int(size) for _, size, _ in noted("batches")) == found.samples <= 2100
    assert found.best.samples == 1600 and any("budget stopped" in note for note in found.notes)


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ("--grid shift=1,2 --budget 1699", "need 1700"),
        ("--grid shift", "KEY=VALUE"),
        ("--grid shift=1,,2", "a value is empty"),
        ("--grid shift=1,1.0", "twice"),
        ("--grid shift=1,2 --option shift=3", "both an --option and a --grid"),
        ("--grid shfit=1,2", "Did you mean 'shift'"),
        ("--grid shift=1,2 --tolerance lots", "such as 1%"),
        ("--checkpoint run/*.pt", "Nothing matches"),
        ("--grid shift=1,2 --out page.pdf", ".html or .csv"),
        ("--grid shift=1,2 --out no/page.html", "does not exist"),
        ("--grid shift=1,2 --reference nowhere", "nowhere"),
        (" ".join(f"--grid k{i}=1,2" for i in range(11)), "2,048 cells"),
    ],
)
def test_bad_input_gets_one_error_and_no_sample(command, noted, more, said):
    done = command(*f"{LINE} {more}".split())
    assert (done.returncode, done.stderr.count("Error"), noted("batches")) == (2, 1, [])
    assert said in done.stderr and len(noted("loads")) <= 1


def test_a_count_too_small_to_forecast_scores_every_cell():
    found = sweep(grid={"shift": [0, 0.3]}, n=80)
    assert [cell.samples for cell in found.cells] == [80, 80]
    assert any("no room for a forecast" in note for note in found.notes)
    with pytest.raises(BadInput, match="MODULE:FUNCTION"):
        sweep(generator=lambda batch: None)


def test_the_table_the_csv_and_the_page_keep_users_text_as_text(command, page):
    write_files(Path("run"), {"=<b>$1$.txt": "0.1", "x$^.txt": "0.5"})
    line = f"{LINE} --checkpoint run/* --grid shift=-0.1,0.2 --grid scale=1,bad"
    done = command(*line.split(), "--out", "s.csv", "--out", "s.html")
    assert done.returncode == 0 and "measured" in done.stdout and "forecast" in done.stdout
    rows = list(csv.DictReader(Path("s.csv").read_text().splitlines()))
    (best,) = (row for row in rows if row["outcome"] == "best")
    assert (len(rows), best["samples"], best["fid-forecast"]) == (8, "1600", "")
    assert float(best["fid"]) == fidfleet.status(best["job"]).result.fid
    page.goto(Path("s.html").resolve().as_uri())
    assert "=<b>$1$.txt shift=-0.1 scale=1" in page.inner_text("h1")
    assert page.eval_on_selector_all("img", "all => all.map(i => i.naturalWidth > 0)") == [True] * 5
    assert page.locator(".scroll tr").count() == 9


def test_diffusers_changes_its_sampler_without_loading_again():
    from fidfleet_workers.generators.diffusion import loader

    tiny_models.text_to_image(Path("tokens")).save_pretrained("model")
    Path("prompts.txt").write_text("a cat\na dog")
    request = dict(generator="diffusers", checkpoint="model", prompts="prompts.txt", n=4)
    request |= dict(reference="real.npy", options={"guidance": 2, "height": 16, "width": 16})
    with mock.patch.object(loader, "assemble", wraps=loader.assemble) as assemble:
        found = fidfleet.sweep(**request, grid={"scheduler": ["ddpm", None], "steps": [2, 3]})
    assert assemble.call_count == 1
    assert len({cell.metrics["fid"].value for cell in found.cells}) == 4
    for cell in found.cells[1:3]:
        fresh = fidfleet.score(**request | dict(options=cell.options, store="fresh"))
        assert (fresh.job, fresh.fid) == (cell.job, pytest.approx(cell.metrics["fid"].value))
    sampler = loader.load(Path("model"), torch.device("cpu"), guidance=2, steps=3)
    assert sampler.with_options({"guidance": 5}).settings == {"guidance_scale": 5}


def test_a_model_whose_options_were_refused_is_not_taken_for_the_one_before():
    write_files(Path("run"), {"a.txt": "0.0", "b.txt": "0.5"})
    with open_stager(RUN.parse({})) as stager, open_runner(stager) as runner:

        def use(name, **options):
            spec = SCORE.parse(SHARED | dict(checkpoint=f"run/{name}.txt", options=options))
            runner.try_generator(plan_job(spec, stager).samples.generator, count=1)

        use("a")
        with pytest.raises(BadInput, match="Unknown option"):
            use("b", shfit=1)
        use("a")
    assert Path("batches").read_text().count(" 0.0,") == 2


def test_the_manuals_sampler_option_gives_what_the_same_option_of_load_gives():
    pages = guides.blocks("docs/generators.md", "python")[:2]
    write_files(Path(), {"mine.py": pages[0] + pages[1].replace("def load", "def reusable")})
    Path("models.py").write_text(
        "import torch\nclass Generator(torch.nn.Linear):\n"
        "    def __init__(self): super().__init__(512, 192)\n"
        "    def forward(self, z, labels): return super().forward(z).tanh().view(-1, 3, 8, 8)\n"
    )
    torch.save(torch.nn.Linear(512, 192).state_dict(), "g.pt")
    request = dict(checkpoint="g.pt", grid={"truncation": [0.7, 3.0]}, n=200, value_range=(-1, 1))
    a, b = (sweep(generator=f"mine:{name}", **request).cells for name in ("load", "reusable"))
    assert [cell.metrics for cell in a] == [cell.metrics for cell in b]
    assert a[0].metrics != a[1].metrics
