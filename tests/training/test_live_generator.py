"""A model in memory is scored as its checkpoint would be, and its training is not disturbed."""

import functools
import os
import random
import types
from pathlib import Path

import numpy as np
import pytest
import torch

import fidfleet
from fidfleet import BadInput
from oracles import tiny_fid
from small_gan import REFERENCE, model, quantised


def score(generator, n=120, **options):
    return fidfleet.score(generator=generator, n=n, reference=REFERENCE, **options)


def stored_bytes(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def test_it_gives_the_score_of_its_samples_and_of_its_checkpoint():
    network, made = model(), []

    def sample(batch):
        made.append(network(batch.noise(16)))
        return made[-1]

    live = score(sample, shard_size=70, metrics="kid,precision,copies")
    assert live.fid == pytest.approx(tiny_fid(quantised(torch.cat(made)), REFERENCE), rel=1e-5)
    torch.save(network.state_dict(), "g.pt")
    saved = score("small_gan:load", checkpoint="g.pt", metrics="kid,precision,copies")
    assert live.flat_dict() == pytest.approx(saved.flat_dict(), rel=1e-4)
    assert (live.shards.computed, live.samples.label) == (3, "sample in memory")
    assert fidfleet.compare(live, saved).paired
    assert fidfleet.features(live)[0].shape == (120, 64)


def test_it_samples_again_in_every_call_and_two_calls_are_paired_without_features(monkeypatch):
    network = model()

    def run():
        return score(lambda batch: network(batch.noise(16)), n=400, keep_features=False)

    first, again = run(), run()
    with torch.no_grad():
        network[0].bias += 0.05
    changed = run()
    assert (again.fid, again.shards.computed, again.shards.reused) == (first.fid, 1, 1)
    assert len({first.job, again.job, changed.job}) == 3
    assert changed.fid != first.fid
    found = fidfleet.compare(first, changed)
    assert found.paired
    assert 0 < found.stderr < first.metrics["fid"].stderr / 3
    with pytest.raises(BadInput, match="keep_features=True"):
        fidfleet.features(first)


def test_with_no_store_set_only_the_reference_and_small_records_are_kept(monkeypatch, tmp_path):
    monkeypatch.delenv("FIDFLEET_STORE")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    network = model()
    results = []
    for _ in range(2):
        before = stored_bytes("data")
        results.append(score(lambda batch: network(batch.noise(16)), n=500, protocol="wide"))
    assert stored_bytes("data") - before < 30_000
    assert fidfleet.status(results[1].job).result.fid == results[0].fid
    assert stored_bytes(os.environ["FIDFLEET_CACHE"]) == 0


def test_the_report_of_a_kept_job_has_thumbnails_and_the_store_no_other_pixels(shown):
    result = score(lambda batch: batch.noise(3, 64, 64).tanh(), save_samples="out.npz")
    assert shown(f"report {result.job}")["left_out"] == {}
    assert {path.stem.split("-")[0] for path in Path("store/v1/shards").glob("*/*")} == {
        "partial",
        "thumbnails",
    }
    assert tiny_fid(np.load("out.npz")["arr_0"], REFERENCE) == pytest.approx(result.fid, rel=1e-5)


class Trainer:
    def __init__(self, network):
        self.models = {"ema": [network]}

    def sample(self, batch):
        return self.models["ema"][0](batch.noise(16))

    __call__ = sample


class TakesBatch(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, batch):
        return self.network(batch.noise(16))


def with_network(network, batch):
    return network(batch.noise(16))


def by_global_name(network):
    return eval("lambda batch: [G(z) for z in [batch.noise(16)]][0]", {"G": network})


def in_another_module(network):
    models = types.ModuleType("models")
    models.ema = network
    return eval("lambda batch: models.ema(batch.noise(16))", {"models": models})


def through_a_helper(network):
    helpers = types.ModuleType("helpers")
    exec("class Sampler:\n def draw(self, z): return G(z)", vars(helpers))
    exec("def draw(z): return sampler.draw(z)", vars(helpers))
    helpers.G, helpers.sampler = network, helpers.Sampler()
    return eval("lambda batch: helpers.draw(batch.noise(16))", {"helpers": helpers})


WAYS = {
    "a global of a helper's method": through_a_helper,
    "in an imported module": in_another_module,
    "closure": lambda network: lambda batch: network(batch.noise(16)),
    "global, as in a notebook": by_global_name,
    "partial": lambda network: functools.partial(with_network, network),
    "decorated": lambda network: torch.no_grad()(lambda batch: with_network(network, batch)),
    "method": lambda network: Trainer(network).sample,
    "object": Trainer,
    "module": TakesBatch,
    "that sets the mode": lambda network: lambda batch: network.eval()(batch.noise(16)),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_model_in_train_mode_is_scored_in_eval_mode_and_left_as_it_was(way):
    network, frozen = model(), model().eval()
    network[2].eval()
    result = score(WAYS[way](network))
    assert [each.training for each in network] == [True, True, False, True, True]
    assert network[1].num_batches_tracked == 0
    assert result.fid == score(lambda batch: frozen(batch.noise(16))).fid


def test_a_frozen_torchscript_model_and_a_default_device():
    frozen = torch.jit.freeze(torch.jit.script(model().eval()))
    reference = torch.utils.data.TensorDataset(torch.from_numpy(REFERENCE))
    expected = score(functools.partial(with_network, model())).fid
    with torch.device("meta"):
        sample = functools.partial(with_network, frozen)
        result = fidfleet.score(generator=sample, n=120, reference=reference, value_range=(-1, 1))
    assert result.fid == pytest.approx(expected, rel=1e-4)
    assert torch.get_default_device().type == "cpu"


def test_samples_from_0_to_1_that_overshoot_are_not_taken_for_minus_1_to_1():
    with pytest.raises(BadInput, match="--value-range 0,1"):
        score(lambda batch: batch.noise(3, 8, 8).tanh() * 0.75 + 0.5)


def global_state():
    return (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        random.getstate(),
        torch.is_autocast_enabled("cpu"),
        torch.is_grad_enabled(),
        torch.get_float32_matmul_precision(),
        torch.backends.cudnn.benchmark,
        torch.get_default_dtype(),
        torch.get_num_threads(),
    )


@pytest.mark.parametrize("fails", [False, True])
def test_the_callers_state_reaches_the_generator_and_is_given_back(fails):
    network, seen, made = model(), [], []

    def sample(batch):
        seen.append((torch.is_autocast_enabled("cpu"), torch.get_float32_matmul_precision()))
        torch.backends.cudnn.benchmark = True
        np.random.rand(), random.random()
        made.append(network(torch.randn(len(batch), 16)))
        return made[-1] * (torch.nan if fails else 1)

    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            before = global_state()
            if fails:
                with pytest.raises(BadInput, match="Sample 0 of sample in memory has NaN"):
                    score(sample)
            else:
                result = score(sample)
            assert global_state() == before
            network(torch.ones(2, 16)).float().sum().backward()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert set(seen) == {(True, "medium")}
    assert network.training and network[0].weight.grad is not None
    if not fails:  # the generator ran in bfloat16, and the network did not
        expected = tiny_fid(quantised(torch.cat(made).float()), REFERENCE)
        assert result.fid == pytest.approx(expected, rel=1e-5)


def test_labels_and_prompts_reach_it():
    Path("prompts.txt").write_text("a\nb\nc\n")
    seen = []

    def sample(batch):
        seen.extend(zip(batch.indices, batch.labels.tolist(), batch.prompts, strict=True))
        return batch.noise(3, 8, 8).tanh()

    with torch.inference_mode():
        score(sample, n=7, classes=2, prompts="prompts.txt", batch_size=3)
    assert seen == [(i, i % 2, "abc"[i % 3]) for i in range(7)]


def never(batch):
    raise AssertionError("sampled")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(reference="nowhere"), "nowhere does not exist"),
        (dict(reference=iter([])), "gave no images"),
        (dict(metrics="is"), "needs a protocol whose network is Inception"),
        (dict(metrics="precision", n=2), "needs at least"),
        (dict(checkpoint="g.pt"), "takes no checkpoint"),
        (dict(options={"steps": 3}), "takes no options"),
        (dict(broker="redis://127.0.0.1:1"), "Leave out broker"),
        (dict(distribute=True), "Did you mean 'distributed'"),
        (dict(generator="__main__:load"), "pass the sampling function itself"),
        (dict(generator=model()), r"lambda batch: model\(batch.noise"),
    ],
)
def test_a_bad_request_is_refused_before_sampling(options, message):
    with pytest.raises(BadInput, match=message):
        fidfleet.score(**{"generator": never, "n": 20, "reference": REFERENCE, **options})


def test_a_function_is_not_sent_to_a_fleet_that_the_settings_name(monkeypatch):
    monkeypatch.setenv("FIDFLEET_BROKER", "redis://127.0.0.1:1")
    assert score(lambda batch: batch.noise(3, 8, 8).tanh()).samples.count == 120
    with pytest.raises(BadInput, match="Save a checkpoint"):
        fidfleet.submit(generator=never, n=20, reference=REFERENCE)


def test_a_store_that_takes_no_more_writes_does_not_cost_the_score():
    def sample(batch):
        if not batch.indices.start:
            Path("store/v1/jobs").symlink_to("nowhere")  # can be read, and not written
        return batch.noise(3, 8, 8).tanh()

    expected = score(lambda batch: batch.noise(3, 8, 8).tanh(), store="other").fid
    result = score(sample)
    assert result.fid == expected
    assert "was not recorded" in result.notes[-1]


def test_named_calls_can_be_found_again_and_so_can_one_that_failed():
    def run(step, gain):
        def sample(batch):
            return batch.noise(3, 8, 8).tanh() * gain

        return score(sample, name="run-7", tags={"step": torch.tensor(step)}, keep_features=False)

    first, second = run(1, 1), run(2, 0.9)
    with pytest.raises(BadInput, match="NaN"):
        run(3, torch.nan)
    jobs = fidfleet.list_jobs(name="run-*").jobs
    assert [(job.tags["step"], job.state) for job in jobs] == [
        (3, "failed"),
        (2, "done"),
        (1, "done"),
    ]
    assert "has NaN" in fidfleet.status("run-7@step=3").message
    assert (second.name, second.tags) == ("run-7", {"step": 2})
    assert fidfleet.compare("run-7@step=1", "run-7@step=2").difference == first.fid - second.fid
