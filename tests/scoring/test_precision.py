"""`--precision auto`, with a GPU's rounding simulated. Exact features serve it, and never back."""

import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import fidfleet
from fidfleet import BadInput
from fidfleet.config.option_sets import SCORE
from fidfleet.plan.job import plan_job
from fidfleet.plan.stager import open_stager
from fidfleet.results.stored import stored_result
from fidfleet.run.jobs import run_job
from fidfleet.run.local_executor import open_runner
from fidfleet_storage.backends.store import open_store
from fidfleet_storage.formats import keys
from fidfleet_storage.repositories.shard_parts import part_of
from fidfleet_workers.networks import probe
from fidfleet_workers.networks.extractor import Extractor
from fidfleet_workers.networks.protocols import find_protocol
from fidfleet_workers.shard.earlier_samples import relative_error
from fidfleet_workers.shard.parts import join_parts
from making import pictures, write_settled
from oracles import tiny_features, tiny_fid
from simulated_tf32 import rounded, simulated_tf32
from torchrun import torchrun

SAMPLES, REFERENCE = pictures(40), pictures(50, seed=1)
EXACT = pytest.approx(tiny_fid(SAMPLES, REFERENCE), rel=2e-6)


@pytest.fixture(autouse=True)
def one_thread(monkeypatch, isolated):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def score(samples=SAMPLES, reference=REFERENCE, **options):
    return fidfleet.score(samples, reference=reference, shard_size=25, **options)


def precision_of(job):
    return stored_result(open_store("store"), job).protocol.precision


def tf32_keys():
    return sorted(Path("store").rglob("*-tf32.h5"))


def test_the_simulation_keeps_ten_bits_as_float16_does():
    values = torch.from_numpy(np.random.RandomState(0).uniform(1, 9, 1000).astype(np.float32))
    assert torch.equal(rounded(values), values.half().float())


def test_on_a_cpu_it_is_float32():
    auto, exact = score(), score(precision="float32")
    assert (auto.protocol, auto.fid) == (exact.protocol, EXACT)
    assert (auto.protocol.precision, exact.shards.computed, tf32_keys()) == ("float32", 0, [])


def test_tf32_is_reported_and_never_serves_an_exact_job():
    with simulated_tf32():
        auto = score()
        assert 1e-5 < relative_error(fidfleet.features(auto)[0], tiny_features(SAMPLES)) < 1e-3
        assert (auto.protocol.precision, "tf32" in str(auto)) == ("tf32", True)
        assert auto.fid == pytest.approx(EXACT.expected, rel=1e-3)
        assert score().shards.computed == 0
        exact = score(precision="float32")
        assert (exact.protocol.precision, exact.shards.computed, exact.fid) == ("float32", 4, EXACT)
        assert (score().job, score(precision="float32").job) == (auto.job, exact.job)
    assert auto.job != exact.job
    assert relative_error(fidfleet.features(exact)[0], tiny_features(SAMPLES)) < 1e-6
    assert auto.protocol.id == exact.protocol.id
    assert abs(fidfleet.compare(auto, exact).difference) == pytest.approx(abs(auto.fid - exact.fid))


def test_exact_features_and_results_serve_it():
    exact = score(precision="float32")
    with simulated_tf32():
        again, more, other = score(), score(metrics="kid"), score(pictures(40, seed=2))
    assert (again.job, again.fid, again.shards.computed) == (exact.job, exact.fid, 0)
    assert (more.protocol.precision, more.fid, more.shards.computed) == ("float32", EXACT, 0)
    assert (other.protocol.precision, other.shards.computed) == ("tf32", 2)


def test_a_cached_factor_of_a_tf32_reference_is_reported_too():
    with simulated_tf32():
        score()
    assert score(pictures(40, seed=2)).protocol.precision == "tf32"


def test_a_lost_job_record_does_not_make_a_tf32_result_exact():
    with simulated_tf32():
        Path("store", keys.job(score().job)).unlink()
        assert score(precision="float32").protocol.precision == "float32"


def test_two_commands_cannot_record_one_job_with_two_precisions():
    spec = SCORE.parse(dict(samples=SAMPLES, reference=REFERENCE, shard_size=25))
    with open_stager(spec.run) as stager:
        job = plan_job(spec, stager)
        score(precision="float32")
        with pytest.raises(BadInput, match="elsewhere with --precision float32"):
            run_job(job, stager)


def test_a_probe_past_the_limit_keeps_float32(caplog):
    with simulated_tf32(bits=3), caplog.at_level(logging.WARNING):
        result = score()
    assert (result.protocol.precision, result.fid, tf32_keys()) == ("float32", EXACT, [])
    assert "past the limit of 1e-02" in caplog.text


def test_a_probe_that_overflows_is_past_the_limit():
    exact = {"features": torch.ones(2, 3), "spatial": torch.ones(2, 3)}
    assert not probe.error(exact | {"spatial": torch.full((2, 3), torch.nan)}, exact) <= 1


def test_inceptions_first_layers_stay_exact(torchvision_weights):
    """With every layer rounded, as the peers run it, the error is over 5e-3."""
    protocol, cpu = find_protocol("torchvision"), torch.device("cpu")
    images = [probe.images(2, 32, seed=5)]
    with simulated_tf32():
        auto, exact = (
            Extractor(protocol, torchvision_weights, cpu, p) for p in ("auto", "float32")
        )
        error = probe.error(auto(images), exact(images))
    assert (auto.uses_tf32, exact.uses_tf32) == (True, False)
    assert 5e-4 < error < 3e-3


def test_exported_statistics_keep_their_precision(shown):
    np.save("real.npy", REFERENCE)
    with simulated_tf32():
        shown("reference add real real.npy")
        shown("reference export real --out fast.npz")
        shown("reference export real --out exact.npz --precision float32")
    assert score(reference="fast.npz").protocol.precision == "tf32"
    assert score(reference="exact.npz", precision="float32").fid == EXACT
    with pytest.raises(BadInput, match="statistics from TF32"):
        score(reference="fast.npz", precision="float32")


def test_recompute_and_compaction_reach_tf32_features(shown):
    with simulated_tf32():
        first = score()
    before = sum(each.stat().st_size for each in tf32_keys())
    shown("gc --compact --delete")
    assert (
        0
        < sum(each.stat().st_size for each in tf32_keys() if "shards" in each.parts)
        < before / 1.5
    )
    assert score(metrics="kid").fid == pytest.approx(first.fid)
    again = fidfleet.features(score(recompute=True))[0]
    assert relative_error(again, tiny_features(SAMPLES)) < 1e-6
    shown("gc --older-than 0 --delete")
    assert tf32_keys() == []


@pytest.mark.parametrize(("given", "used"), [("auto", "tf32"), ("float32", "float32")])
def test_a_board_keeps_the_precision_that_it_was_made_with(shown, given, used):
    np.save("real.npy", REFERENCE)
    np.save("entry.npy", SAMPLES)
    shown(f"board create b --reference real.npy -n 40 --precision {given}")
    with simulated_tf32():
        (entry,) = shown("board submit b entry.npy --name one")["entries"]
    assert precision_of(entry["job"]) == used
    fidfleet.score("entry.npy", reference="real.npy", precision="float32")
    assert all(check["passed"] for check in shown("board verify b one")["checks"])


@pytest.mark.parametrize(
    ("first", "then", "used", "is_one_series"),
    [
        ("float32", "auto", "float32", True),
        ("auto", "auto", "tf32", True),
        ("auto", "float32", "float32", False),
    ],
)
def test_a_series_that_is_exact_stays_so(shown, real, first, then, used, is_one_series):
    series = []
    for step, precision in enumerate((first, then)):
        watch = dict(name="run", checkpoints="*.txt", generator="scripted:load", reference="real")
        keys_ = watch | dict(samples=30, precision=precision)
        lines = (f"{key} = {json.dumps(value)}" for key, value in keys_.items())
        Path("fidfleet.toml").write_text("\n".join(["[[watch]]", *lines]))
        write_settled(f"step-{step}.txt", -step / 100)
        with simulated_tf32():
            scored = shown("nightly --once")["scored"]
        series.append(shown("nightly history run")["series"])
    assert {precision_of(point["job"]) for point in scored} == {used}
    assert (series[0] == series[1], len(scored)) == (is_one_series, 1 if is_one_series else 2)


def test_one_part_in_tf32_marks_its_whole_shard():
    spec = SCORE.parse(dict(samples=SAMPLES, reference=REFERENCE))
    with open_stager(spec.run) as stager:
        job, store = plan_job(spec, stager), stager.store
        work = job.work()[job.samples.shards[0].id]

        def compute(work):
            with open_runner(stager) as runner:
                return runner.compute(work, job.protocols, None, lambda done: None)

        with simulated_tf32():
            for key, data in compute(part_of(work, range(10, 20))).objects():
                store.create(key, data)
        joined = join_parts(store, work, store.keys(keys.shard(work.shard.id)), compute)
    assert next(joined.objects())[0] == keys.output(work.shard.id, work.outputs[0], tf32=True)


def test_ranks_may_differ_in_their_arithmetic():
    Path("train.py").write_text(
        "import os, torch, fidfleet\n"
        "from making import pictures\n"
        "torch.distributed.init_process_group('gloo')\n"
        "os.environ['STANDIN_TF32'] = '1' * (rank := int(os.environ['RANK']))\n"
        "scorer = fidfleet.Scorer(reference=pictures(50, seed=1), distributed=True)\n"
        "scorer.update(pictures(40)[rank::2])\n"
        "result = scorer.compute()\n"
        "open(f'{rank}.out', 'w').write(f'{result.protocol.precision} {result.fid}')\n"
    )
    torchrun(2, "train.py")
    precision, fid = Path("0.out").read_text().split()
    assert (precision, float(fid)) == ("tf32", pytest.approx(EXACT.expected, rel=1e-3))


def test_a_worker_switches_between_the_two(cluster):
    cluster.worker(environment={"STANDIN_TF32": "1"})
    auto, exact = (score(precision=each, **cluster.settings) for each in ("auto", "float32"))
    assert (auto.protocol.precision, auto.fid != exact.fid) == ("tf32", True)
    assert (exact.protocol.precision, exact.shards.computed, exact.fid) == ("float32", 4, EXACT)


@pytest.mark.parametrize("is_live", [False, True])
def test_an_exact_job_without_features_does_not_make_it_compute_twice(is_live):
    def again(**options):
        reference = iter([REFERENCE]) if is_live else REFERENCE
        return score(
            reference=reference, **({"keep_features": False} if is_live else {}), **options
        )

    exact = again(precision="float32")
    for stale in ("shards", "factors"):
        shutil.rmtree(f"store/v1/{stale}", ignore_errors=True)
    with simulated_tf32():
        auto = again()
    assert (auto.protocol.precision, auto.job != exact.job) == ("tf32", True)
    assert all("tf32" in each.name for each in Path("store/v1/shards").rglob("partial-*"))
