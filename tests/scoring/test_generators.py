"""Users' generator functions."""

import importlib
import itertools
import json
import os
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import fidfleet
from fidfleet import BadInput
from fidfleet.plan import job
from making import pictures, write_files
from oracles import tiny_fid

REFERENCE = pictures(30, seed=1)
_names = itertools.count()


def define(expression):
    """A generator in the working directory, whose samples are `expression`."""
    name = f"generator{next(_names)}"
    Path(f"{name}.py").write_text(
        "import torch\n\ndef load(checkpoint, device, **options):\n"
        f"    return lambda batch: {expression}\n"
    )
    return f"{name}:load"


def score(generator, n=20, **options):
    return fidfleet.score(generator=generator, n=n, reference=REFERENCE, **options)


def samples_of(generator, n=20, **options):
    path = f"samples{next(_names)}.npz"
    score(generator, n, save_samples=path, **options)
    return np.load(path)["arr_0"]


@pytest.mark.parametrize(("shard_size", "batch_size"), [(1, 1), (7, 3), (19, 64)])
def test_samples_do_not_depend_on_shards_or_batches(shard_size, batch_size):
    cut = samples_of("scripted:load", shard_size=shard_size, batch_size=batch_size)
    np.testing.assert_array_equal(cut, samples_of("scripted:load"))
    assert len(np.unique(cut, axis=0)) == 20
    assert not np.array_equal(cut, samples_of("scripted:load", seed=1))


def test_more_samples_compute_only_the_new_shards():
    score("scripted:load", 20, shard_size=10)
    more = score("scripted:load", 50, shard_size=10)
    assert (more.samples.count, more.shards.computed, more.shards.reused) == (50, 3, 5)


@pytest.mark.parametrize("destination", ["saved", "saved.npz"])
def test_saved_samples_score_as_the_live_ones(destination):
    live = score("scripted:load", shard_size=7, save_samples=destination)
    assert fidfleet.score(destination, reference=REFERENCE).fid == pytest.approx(live.fid, rel=1e-5)
    with pytest.raises(BadInput, match="exists"):
        score("scripted:load", save_samples=destination)


def test_floats_become_8_bits_by_the_stated_rule():
    values = [-1.3, -1, -0.997, -0.004, -0.001, 0, 0.004, 0.5, 0.996, 1, 1.4]
    generator = define(f"torch.tensor({values}).expand(len(batch), 1, 2, -1)")
    expected = np.floor(127.5 * np.array(values) + 128).clip(0, 255)
    np.testing.assert_array_equal(samples_of(generator)[0, 0, :, 2], expected)


def test_several_protocols_share_one_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("SCRIPT", str(tmp_path))
    both = score("scripted:load", protocol="tiny,tiny-other", shard_size=10, prepare="adm:12")
    assert len((tmp_path / "batches").read_text().splitlines()) == 2
    assert len((tmp_path / "loads").read_text().splitlines()) == 1
    alone = [
        score("scripted:load", protocol=p, store=p, prepare="adm:12")
        for p in ("tiny", "tiny-other")
    ]
    assert both.fid == pytest.approx(alone[0].fid)
    assert both.other_protocols[0].metrics["fid"].value == pytest.approx(alone[1].fid)
    assert alone[0].fid != pytest.approx(alone[1].fid)


@pytest.mark.parametrize(
    ("expression", "said"),
    [
        (
            "batch.noise(3, 8, 8).tanh() / (torch.tensor(batch.indices) != 13).view(-1, 1, 1, 1)",
            "Sample 13",
        ),
        ("batch.noise(3, 8, 8)[1:].tanh()", r"samples 0 to 19.*\(19, 3, 8, 8\)"),
        ("batch.noise(8, 8, 3).tanh()", r"\(20, 8, 8, 3\)"),
        ("batch.noise(3, 8, 8).long()", "int64"),
        ("None", "NoneType"),
        ("1 / 0", r"generator\d+\.py:4.*ZeroDivisionError"),
        ("batch.noise(3, 8, 8).sigmoid()", "--value-range 0,1"),
        ("batch.noise(3, 8, 8).sigmoid() * 255", "--value-range 0,255"),
    ],
)
def test_bad_samples_are_refused_by_number(expression, said):
    with pytest.raises(BadInput, match=said):
        score(define(expression))


def test_a_stated_range_is_used_and_always_clamps():
    plain = samples_of(define("(batch.noise(3, 8, 8) * 99 + 128).clamp(0, 255).round().byte()"))
    stated = samples_of(define("batch.noise(3, 8, 8) * 99 + 128"), value_range=(0, 255))
    np.testing.assert_array_equal(stated, plain)


def test_a_last_shard_of_one_bright_image_is_not_taken_for_a_wrong_range():
    generator = define("batch.noise(3, 8, 8).tanh().abs() - int(batch.indices[0] < 20)")
    assert score(generator, 21, shard_size=20).samples.count == 21


@pytest.mark.parametrize(
    "noise",
    [
        "torch.randn(len(batch), 3, 8, 8)",
        "torch.tensor(__import__('numpy').random.randn(len(batch), 3, 8, 8))",
    ],
)
def test_global_randomness_is_repeatable_fresh_and_given_back(noise):
    generator = define(f"{noise}.tanh()")
    state = torch.get_rng_state()
    first = samples_of(generator, batch_size=5, store="one")
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1), np.random.rand()
    np.testing.assert_array_equal(samples_of(generator, batch_size=5, store="two"), first)
    assert len(np.unique(first, axis=0)) == 20
    assert score(generator, batch_size=5).samples.noise_batch_sizes == (5,)
    assert score("scripted:load").samples.noise_batch_sizes == ()


def test_a_callers_autocast_does_not_change_the_score():
    with torch.autocast("cpu", dtype=torch.bfloat16):
        inside = score("scripted:load", store="other")
    assert inside.fid == score("scripted:load").fid


def test_running_out_of_memory_halves_the_batch(tmp_path, monkeypatch):
    expected = score("scripted:load", 32, store="other").fid
    monkeypatch.setenv("SCRIPT", str(tmp_path))
    (tmp_path / "small-memory").touch()
    assert score("scripted:load", 32, shard_size=16, batch_size=16).fid == pytest.approx(
        expected, rel=1e-5
    )
    sizes = [line.split()[2] for line in (tmp_path / "batches").read_text().splitlines()]
    assert sizes == ["16", "8", *["4"] * 8]


def test_labels_are_saved_and_recorded():
    generator = define("batch.labels.byte().view(-1, 1, 1, 1).expand(-1, 3, 8, 8)")
    for labels in (None, "random"):
        result = score(
            generator, classes=3, labels=labels, save_samples=f"{labels}.npz", shard_size=7
        )
        saved = np.load(f"{labels}.npz")
        np.testing.assert_array_equal(saved["arr_0"][:, 0, 0, 0], saved["arr_1"])
        assert np.array_equal(saved["arr_1"], np.arange(20) % 3) == (labels is None)
        assert result.samples.generator.labels == (labels or "balanced")


def test_a_prompts_file_is_the_same_however_it_was_saved():
    generator = define("torch.tensor([len(p) for p in batch.prompts]).byte().view(-1, 1, 1, 1)")
    files = {"clean": "a cat\nun café noir\n", "windows": "\ufeffa cat \r\n\r\nun café noir"}
    write_files(Path(), files | {"utf-16": "a cat".encode("utf-16")})
    assert samples_of(generator, 3, prompts="windows")[:, 0, 0, 0].tolist() == [5, 12, 5]
    assert score(generator, prompts="windows").job == score(generator, prompts="clean").job
    with pytest.raises(BadInput, match="UTF-8"):
        score(generator, prompts="utf-16")


def test_options_and_assets_reach_the_function_and_are_identity(command, real):
    generator = define(
        "print('noise') or torch.full((len(batch), 1, 8, 8), "
        "options['level'] + int(options['vae'].read_text()), dtype=torch.uint8)"
    )
    for level, text in ((1, "10"), (2, "10"), (2, "90")):
        Path("vae.txt").write_text(text)
        arguments = f"--option level={level} --asset vae=vae.txt -n 4 --json".split()
        found = json.loads(
            command("score", "--generator", generator, "--reference", real, *arguments).stdout
        )
        expected = tiny_fid(np.full((4, 8, 8, 3), level + int(text), np.uint8), REFERENCE)
        assert found["metrics"]["fid"]["value"] == pytest.approx(expected, rel=1e-5)


PACKAGE = {
    "proj/__init__.py": "",
    "proj/gen.py": textwrap.dedent("""
        import torch
        def load(checkpoint, device):
            from .parts import level
            return lambda batch: torch.full((len(batch), 3, 8, 8), level(), dtype=torch.uint8)
    """),
    "proj/parts.py": "import knobs\ndef level(): return knobs.LEVEL\n",
    "knobs.py": "LEVEL = 10\n",
}


@pytest.mark.parametrize("code", [None, "."])
def test_an_edit_to_any_imported_module_gives_the_new_score(tmp_path, monkeypatch, code):
    monkeypatch.chdir(write_files(tmp_path / "work", PACKAGE))
    for level in (10, 90):
        Path("knobs.py").write_text(f"LEVEL = {level}\n")
        os.utime("knobs.py", (0, 0))  # the same size and time, which fools Python's bytecode cache
        assert samples_of("proj.gen:load", code=code)[0, 0, 0, 0] == level
    assert "knobs" not in sys.modules


def test_what_a_module_imports_cannot_be_named_as_the_generator():
    with pytest.raises(BadInput, match="not a function of your own"):
        score("scripted:torch.load", options={"weights_only": False})


def test_a_checkpoint_that_is_overwritten_during_its_job_is_scored_as_submitted(monkeypatch):
    Path("g.txt").write_text("0.5")
    list_reference = job.list_reference
    expected = score("scripted:load", options={"shift": 0.5}).fid
    monkeypatch.setattr(
        job, "list_reference", lambda *a: Path("g.txt").write_text("9") and list_reference(*a)
    )
    assert score("scripted:load", checkpoint="g.txt").fid == pytest.approx(expected)


def test_the_callers_own_imports_are_left_as_they_were():
    import scripted

    score("scripted:load")
    assert sys.modules["scripted"] is scripted


@pytest.mark.parametrize("code", [None, "."])
def test_a_module_imported_by_a_computed_name_is_scored_and_never_stale(
    tmp_path, monkeypatch, code
):
    hidden = "import importlib\ndef level(): return importlib.import_module('kno' + 'bs').LEVEL\n"
    unrelated = {"old/script.py": "print 'Python 2'", "runs/2030-01-01/copy.py": ""}
    work = write_files(tmp_path / "work", PACKAGE | unrelated | {"proj/parts.py": hidden})
    monkeypatch.chdir(work)
    for level in (10, 20):
        write_files(work, {"knobs.py": f"LEVEL = {level}"})
        assert samples_of("proj.gen:load", code=code)[0, 0, 0, 0] == level


FROM_CONFIG = """import importlib, json, torch
def load(checkpoint, device):
    module, name = json.load(open("model.json"))["target"].rsplit(".", 1)
    level = getattr(importlib.import_module(module), name)
    return lambda batch: torch.full((len(batch), 3, 8, 8), level, dtype=torch.uint8)
"""


def test_a_model_built_from_a_config_follows_the_config_and_its_modules(tmp_path):
    write_files(tmp_path, {"mine.py": FROM_CONFIG})
    for target, source, level in (
        ("A", "A = 1\nB = 2", 1),
        ("B", "A = 1\nB = 2", 2),
        ("B", "B = 3", 3),
    ):
        config = json.dumps({"target": f"ldm.models.net.{target}"})
        write_files(tmp_path, {"model.json": config, "ldm/models/net.py": source})
        assert samples_of("mine:load")[0, 0, 0, 0] == level
    first = score("mine:load")
    write_files(tmp_path, {"runs/2030-01-01/copy.py": "", "env/pyvenv.cfg": "", "env/tool.py": ""})
    assert score("mine:load").job == first.job


@pytest.mark.parametrize(
    ("opened", "option"), [("name", "configs/b.json"), ('f"configs/{name}.json"', "b")]
)
def test_a_config_that_an_option_chooses_is_never_stale(tmp_path, opened, option):
    source = FROM_CONFIG.replace('"model.json"', opened).replace("device)", "device, name)")
    write_files(tmp_path, {"mine.py": source, "levels.py": "A, B = 1, 2"})
    for level, target in enumerate("AB", start=1):
        write_files(tmp_path, {"configs/b.json": json.dumps({"target": f"levels.{target}"})})
        assert samples_of("mine:load", options={"name": option})[0, 0, 0, 0] == level


def test_a_library_installed_into_a_folder_is_not_the_users_code(tmp_path, monkeypatch):
    files = {"nets/__init__.py": "import importlib\nS = importlib.import_module(__name__ + '.s').S"}
    files |= {
        "nets/s.py": "S = 0",
        "nets-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: nets\nVersion: 1",
    }
    files["nets-1.dist-info/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any"
    with zipfile.ZipFile("nets-1-py3-none-any.whl", "w") as wheel:
        for name, text in (files | {"nets-1.dist-info/RECORD": ""}).items():
            wheel.writestr(name, text)
    install = "-m pip install --quiet --no-index --target libs nets-1-py3-none-any.whl"
    subprocess.run([sys.executable, *install.split()], check=True)
    monkeypatch.syspath_prepend(tmp_path / "libs")
    Path("mine.py").write_text(f"import nets\n{SHIFTED}")
    assert score("mine:load").samples.generator.code.keys() == {"mine"}
    del sys.modules["nets"], sys.modules["nets.s"]


SHIFTED = "def load(checkpoint, device):\n    return lambda b: (b.noise(3, 8, 8) + nets.S).tanh()\n"


def score_with_shift(shift, folder, **request):
    write_files(Path(folder), {"nets.py": f"S = {shift}"})
    return fidfleet.score(generator="mine:load", n=20, reference=REFERENCE, **request).fid


@pytest.mark.parametrize("way", ["literal path", "relative path", "beside shipped code"])
def test_an_edit_outside_the_working_directory_gives_the_new_score(tmp_path, monkeypatch, way):
    monkeypatch.setattr(sys, "path", list(sys.path))
    repo = tmp_path / "repo"
    added = {"literal path": str(repo), "relative path": "../repo"}.get(way)
    head = f"import sys\nsys.path.insert(0, {added!r})\n" if added else ""
    write_files(tmp_path / "work", {"mine.py": f"{head}import nets\n{SHIFTED}"})
    monkeypatch.chdir(tmp_path / "work")
    request = {}
    if not added:
        sys.path.append(str(repo))
        request = {"code": "."}
    scores = [score_with_shift(shift, repo, **request) for shift in (0, 1)]
    assert scores[1] == score_with_shift(1, repo, store="fresh", **request) != scores[0]


@pytest.mark.parametrize("namesake", [False, True])
def test_a_module_on_a_computed_path_is_refused(tmp_path, monkeypatch, namesake):
    monkeypatch.setattr(sys, "path", list(sys.path))
    head = f"import sys\nsys.path.insert(0, {str(tmp_path)!r} + '/repo')\nimport nets\n"
    write_files(
        tmp_path / "work", {"mine.py": head + SHIFTED, "nets.py" if namesake else "x": "S = 5"}
    )
    monkeypatch.chdir(tmp_path / "work")
    with pytest.raises(BadInput, match=r"repo/nets\.py.*PYTHONPATH"):
        score_with_shift(0, tmp_path / "repo")


def test_a_computed_name_is_imported_afresh_though_the_caller_has_it(tmp_path, monkeypatch):
    write_files(tmp_path, {"nets.py": "S = 0"})
    Path("mine.py").write_text(
        f"import importlib\nnets = importlib.import_module('ne' + 'ts')\n{SHIFTED}"
    )
    monkeypatch.syspath_prepend(tmp_path)
    callers = importlib.import_module("nets")
    assert score_with_shift(1, tmp_path) == pytest.approx(
        score("scripted:load", options={"shift": 1}).fid
    )
    assert sys.modules.pop("nets") is callers


@pytest.mark.parametrize(
    "line",
    ["import sys; sys.exit(0)", "import argparse; argparse.ArgumentParser().parse_args(['x'])"],
)
def test_a_generator_cannot_end_the_process(tmp_path, line):
    Path("mine.py").write_text(f"{line}\n{SHIFTED}")
    with pytest.raises(BadInput, match="mine:load tried to end the process"):
        score_with_shift(0, tmp_path)
