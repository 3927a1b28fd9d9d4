"""The front door."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import fidfleet
from cluster import COMMAND, until
from fidfleet.run import reuse
from making import pictures, write_folder
from oracles import tiny_fid

SAMPLES, REFERENCE = pictures(21), pictures(30, seed=1)


@pytest.fixture
def fake(tmp_path):
    return write_folder(tmp_path / "fake", SAMPLES)


def test_json_holds_the_score_and_its_provenance(command, fake, real):
    found = json.loads(
        command("score", fake, "--reference", real, "--shard-size", 10, "--json").stdout
    )
    assert found["metrics"]["fid"]["value"] == pytest.approx(tiny_fid(SAMPLES, REFERENCE), rel=1e-5)
    assert (found["samples"]["count"], found["reference"]["count"]) == (21, 30)
    assert found["samples"]["resolutions"] == {"10x12": 21}
    assert found["shards"] == {"computed": 6, "reused": 0}
    assert (found["protocol"]["name"], found["protocol"]["precision"]) == ("tiny", "float32")
    assert found["devices"] == ["cpu"]
    assert found["versions"]["fidfleet"] == [fidfleet.__version__]
    later = json.loads(command("status", found["job"][:8], "--json").stdout)
    assert later["state"] == "done"
    assert later.items() >= found.items()


def test_the_short_result_shows_protocol_counts_and_bias(command, fake, real):
    text = command("score", fake, "--reference", real).stdout
    assert f"{tiny_fid(SAMPLES, REFERENCE):.3f}" in text.splitlines()[0]
    for fact in ("tiny", "21 from", "30 from", "10x12", "biased upward"):
        assert fact in text


@pytest.mark.parametrize(("shard_size", "batch_size"), [(1, 1), (10, 3), (20, 64)])
def test_sharding_preserves_the_score(fake, real, shard_size, batch_size):
    result = fidfleet.score(fake, reference=real, shard_size=shard_size, batch_size=batch_size)
    assert result.fid == pytest.approx(tiny_fid(SAMPLES, REFERENCE), rel=1e-5)


def test_work_is_reused_across_calls_jobs_and_paths(fake, real, tmp_path):
    first = fidfleet.score(fake, reference=real, shard_size=10)
    again = fidfleet.score(fake.rename(tmp_path / "moved"), reference=real, shard_size=10)
    assert (again.job, again.fid, again.shards.computed) == (first.job, first.fid, 0)
    assert again.samples.label.endswith("moved")
    other = fidfleet.score(pictures(10, seed=2), reference=real, shard_size=10)
    assert (other.shards.computed, other.shards.reused) == (1, 3)


def test_a_shard_that_occurs_twice_counts_twice(real):
    doubled = [*SAMPLES[:10], *SAMPLES[:10], *SAMPLES[10:]]
    result = fidfleet.score(doubled, reference=real, shard_size=10)
    assert result.fid == pytest.approx(tiny_fid(doubled, REFERENCE), rel=1e-5)


def test_a_set_against_itself_is_zero_and_constant_images_are_finite(real):
    assert fidfleet.score(real, reference=real).fid == pytest.approx(0, abs=1e-6)
    constant = [SAMPLES[0]] * 5
    result = fidfleet.score(constant, reference=real)
    assert result.fid == pytest.approx(tiny_fid(constant, REFERENCE), rel=1e-5)
    assert fidfleet.score(real, reference=constant).fid == pytest.approx(result.fid)


def test_a_reference_draw_is_seeded_and_covers_a_sorted_set():
    dark_then_light = [
        image // 4 + (index >= 100) * 190 for index, image in enumerate(pictures(200))
    ]
    dark_then_light = [image.astype("uint8") for image in dark_then_light]

    def draw(**options):
        return fidfleet.score(
            dark_then_light, reference=dark_then_light, reference_count=100, **options
        )

    first = draw()
    assert (first.reference.count, first.reference.drawn_from) == (100, 200)
    assert first.fid < tiny_fid(dark_then_light, dark_then_light[:100]) / 10
    assert draw(seed=5).reference.id == first.reference.id != draw(reference_seed=5).reference.id


def test_settings_come_from_options_then_the_environment_then_the_file(fake, real, monkeypatch):
    Path("fidfleet.toml").write_bytes(b"\xef\xbb\xbfshard_size = 30\r\n")

    def shards(**options):
        counts = fidfleet.score(fake, reference=real, **options).shards
        return counts.computed + counts.reused

    assert shards() == 2
    monkeypatch.setenv("FIDFLEET_SHARD_SIZE", "15")
    assert shards() == 4
    assert shards(shard_size=10) == 6


def test_an_option_overrides_a_wrong_setting_and_an_empty_store_is_refused(
    command, real, monkeypatch
):
    monkeypatch.setenv("FIDFLEET_PRECISION", "fp32")
    Path("fidfleet.toml").write_text("batch_size = 'auto'")
    line = f"score {real} --reference {real}".split()
    assert "FIDFLEET_PRECISION" in command(*line, "--batch-size", 4).stderr
    assert "batch_size in fidfleet.toml" in command(*line, "--precision", "float32").stderr
    line += ["--batch-size", 4, "--precision", "float32"]
    assert command(*line).returncode == 0
    assert "--store" in command(*line, "--store", "").stderr


def test_a_shard_that_another_process_has_finished_is_not_computed_again(real, monkeypatch):
    def score():
        return fidfleet.score(generator="scripted:load", n=20, shard_size=10, reference=real)

    expected = score().fid
    monkeypatch.setenv("SCRIPT", ".")
    monkeypatch.setattr(
        reuse, "unfinished", lambda store, work: list(work)
    )  # as it was a moment ago
    assert (score().fid, Path("batches").exists()) == (expected, False)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("nowhere --reference real", "nowhere does not exist"),
        ("empty --reference real", "empty has no images"),
        ("single --reference real", "single has one image"),
        ("real/0000.png --reference real", "not a set of images"),
        ("real", "--reference"),
        ("real --reference real --reference-count 31", "fewer than the 31"),
        ("real --reference real --protocol tensorflo", "Did you mean 'tensorflow'"),
        ("real --reference real --metrics fdi", "Unknown metric"),
        ("real --reference real --shard-size 0", "--shard-size"),
        ("real --reference real --value-range 1,0", "--value-range"),
        ("real --reference real --device cuda:99", "cuda:99"),
        ("real --reference real --device toaster", "toaster"),
        ("real --reference real --weights nowhere.pth", "nowhere.pth"),
        ("real --reference real --checkpoint g.pt", "--checkpoint needs --generator"),
        ("real --reference real --detach", "--broker"),
        ("real --reference real --store real/0000.png", "--store"),
        ("real --reference real --store gs://bucket", "s3://"),
        ("real --reference real --store s3://bucket", "Cannot reach s3://bucket"),
        ("real --reference real --broker redis://:hunter2@127.0.0.1:1", "Cannot use the broker"),
        ("real --reference real --broker redis://:hunter2/x@127.0.0.1:1", "percent-encoded"),
        ("real --reference real --broker 127.0.0.1:1", "redis://"),
        ("--generator dcgan --reference real", "-n 50000"),
        ("--generator dcgan -n 1 --reference real", "-n: "),
        ("--generator dcgan -n 9 --reference real", "--checkpoint"),
        ("--generator dcgan -n 9 --checkpoint real/0000.png --reference real", "not a checkpoint"),
        ("--generator dcgn -n 9 --reference real", "Did you mean 'dcgan'"),
        ("--generator nomodule:load -n 9 --reference real", "no module 'nomodule'"),
        ("--generator scripted:nothing -n 9 --reference real", "nothing"),
        ("--generator scripted:load -n 9 --option shift --reference real", "KEY=VALUE"),
        ("--generator scripted:load -n 9999999 --shard-size 1 --reference real", "--shard-size"),
    ],
)
def test_bad_input_gets_one_clear_error(command, real, tmp_path, arguments, said):
    (tmp_path / "empty").mkdir()
    write_folder(tmp_path / "single", pictures(1))
    done = command("score", *arguments.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert said in done.stderr
    assert len(done.stderr.splitlines()) == 1
    assert "hunter2" not in done.stderr


def test_a_missing_bucket_is_named(command, real, bucket):
    done = command("score", real, "--reference", real, "--store", "s3://Not_A_Bucket/x")
    assert (done.returncode, "Not_A_Bucket" in done.stderr) == (2, True)


@pytest.mark.parametrize(("text", "said"), [("protocl = 'x'", "'protocol'"), ("a b", "line 1")])
def test_a_mistake_in_the_settings_file_is_named(command, real, text, said):
    Path("fidfleet.toml").write_text(text)
    done = command("score", real, "--reference", real)
    assert (done.returncode, said in done.stderr, "fidfleet.toml" in done.stderr) == (2, True, True)


def test_a_mistyped_python_argument_is_named(real):
    with pytest.raises(fidfleet.BadInput, match="protocl"):
        fidfleet.score(real, reference=real, protocl="tiny")


def test_ctrl_c_keeps_finished_shards_and_the_same_command_resumes(
    command, real, tmp_path, monkeypatch
):
    arguments = (
        f"score --generator scripted:load -n 30 --shard-size 10 --reference {real} --json".split()
    )
    monkeypatch.setenv("SCRIPT", str(tmp_path))
    (tmp_path / "hold-20").touch()
    (tmp_path / "batches").touch()
    process = subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True)
    until(lambda: " 20 10 " in (tmp_path / "batches").read_text())
    process.send_signal(signal.SIGINT)
    said = process.communicate()[1]
    assert (process.returncode, "resumes" in said, "Traceback" in said) == (130, True, False)
    (tmp_path / "hold-20").unlink()
    resumed = json.loads(command(*arguments).stdout)
    assert resumed["shards"] == {"computed": 1, "reused": 5}
    fresh = json.loads(command(*arguments, "--store", "fresh").stdout)
    assert resumed["metrics"] == fresh["metrics"]


def test_heavy_libraries_load_only_where_they_are_needed(fake, real, tmp_path):
    def loaded(code):
        report = "import sys; print(*{'torch', 'celery', 'boto3', 'numpy'} & set(sys.modules))"
        run = subprocess.run(
            [sys.executable, "-c", f"{code}\n{report}"], capture_output=True, text=True
        )
        assert run.returncode == 0, run.stderr
        return set(run.stdout.split())

    assert loaded("import fidfleet.cli.main") == set()
    score = f"import fidfleet; fidfleet.score({str(fake)!r}, reference={str(real)!r})"
    assert loaded(score) == {"numpy", "torch"}
    next((tmp_path / "store").rglob("result.json")).unlink()
    assert loaded(score) == {"numpy"}  # it plans and reduces


def test_a_repeated_option_adds_to_the_list(command, real):
    done = command(
        "score", real, "--reference", real, "--metrics", "kid", "--metrics", "recall", "--json"
    )
    metrics = json.loads(done.stdout)["metrics"]
    assert list(metrics) == ["fid", "kid", "recall"]
    assert "deviation" not in metrics["kid"]["details"]  # its one subset is the whole set
