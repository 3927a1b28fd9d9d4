"""The built-in dcgan, and checkpoints as training scripts save them."""

import argparse
import collections
import datetime
import types
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import safetensors.torch
import torch
from torch_ema import ExponentialMovingAverage

import fidfleet
from fidfleet import BadInput
from fidfleet_storage.records.sets import Generator
from fidfleet_workers.generators.dcgan import DCGAN
from making import pictures
from oracles import tiny_fid

REFERENCE = pictures(30, seed=1)


def trained(seed, channels=3):
    torch.manual_seed(seed)
    model = DCGAN(latent=6, hidden=2, channels=channels)
    for _ in range(20):
        model(torch.randn(8, 6))  # gives batch norm statistics that differ from a batch's own
    return model


def expected_fid(model):
    noise = fidfleet.Batch(Generator("dcgan"), range(12), torch.device("cpu")).noise(6)
    pixels = (model.eval()(noise).detach() * 127.5 + 128).clamp(0, 255).byte()
    return pytest.approx(
        tiny_fid(pixels.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).numpy(), REFERENCE), rel=1e-4
    )


def score(content, **options):
    if content is not None:
        torch.save(content, "g.pt")
    return fidfleet.score(
        generator="dcgan", checkpoint="g.pt", n=12, reference=REFERENCE, **options
    )


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def test_it_has_the_courses_shape():
    model = DCGAN()
    assert sum(parameter.numel() for parameter in model.parameters()) == 1_849_155
    names = list(model.state_dict())
    assert (names[0], names[-1]) == ("gen.0.0.weight", "gen.4.0.bias")
    assert model(torch.zeros(2, 64)).shape == (2, 3, 64, 64)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"gen": state, "disc": {"w": torch.ones(2)}, "gen_opt": {"state": {}}},
        lambda state: {"state_dict": prefixed("module.", state), "epoch": 3},
        lambda state: {"model": prefixed("_orig_mod.module.", state)},
        lambda state: {"state_dict": prefixed("generator.", state) | {"disc.w": torch.ones(2)}},
        lambda state: {"ema": state},
        lambda state: {
            "gen": state,
            "args": argparse.Namespace(out=Path("runs"), data=PureWindowsPath("C:/data")),
            "best": np.float64(3.2),
            "random": np.arange(3, dtype=np.uint32),
        },
    ],
)
def test_weights_are_found_wherever_scripts_put_them(wrap):
    model = trained(0)
    assert score(wrap(model.state_dict())).fid == expected_fid(model)


def test_safetensors_old_torch_files_and_grey_models():
    model = trained(0, channels=1)
    safetensors.torch.save_file(model.state_dict(), "g.pt")
    assert score(None).fid == expected_fid(model)
    torch.save({"gen": model.state_dict()}, "g.pt", _use_new_zipfile_serialization=False)
    assert score(None).fid == expected_fid(model)


def test_raw_and_averaged_weights_are_refused_until_one_is_chosen():
    raw, average = trained(0), trained(1)
    both = {"gen": raw.state_dict(), "gen_ema": average.state_dict()}
    with pytest.raises(BadInput, match=r"gen, gen_ema.*--option key="):
        score(both)
    assert score(both, options={"key": "gen_ema"}).fid == expected_fid(average)
    assert score(both, options={"key": "gen"}).fid == expected_fid(raw)
    with pytest.raises(BadInput, match="several"):
        score({"gen": raw.state_dict(), "ema": {"shadow_params": list(average.parameters())}})


class Bomb:
    def __reduce__(self):
        return exec, ("open('exploded', 'w')",)


def test_a_pickle_that_would_run_code_is_refused():
    for content in ({"gen": trained(0).state_dict(), "extra": Bomb()}, trained(0)):
        with pytest.raises(BadInput, match="MODULE:FUNCTION"):
            score(content)
    assert not Path("exploded").exists()


def test_cut_off_foreign_and_incomplete_checkpoints_are_refused():
    state = trained(0).state_dict()
    with pytest.raises(BadInput, match=r"g\.pt does not hold.*fc\.weight"):
        score({"fc.weight": torch.ones(2)})
    with pytest.raises(BadInput, match="running_var"):
        score({name: t for name, t in state.items() if name != "gen.1.1.running_var"})
    Path("g.pt").write_bytes(Path("g.pt").read_bytes()[:-300])
    with pytest.raises(BadInput, match="cut off"):
        score(None)


def test_a_checkpoint_is_known_by_its_bytes_locally_and_on_s3(bucket):
    from fidfleet_storage.backends.store import open_store

    first = score(trained(0).state_dict())
    open_store(bucket).create("renamed.pt", Path("g.pt").read_bytes())
    moved = fidfleet.score(
        generator="dcgan", checkpoint=f"{bucket}/renamed.pt", n=12, reference=REFERENCE
    )
    assert moved.job == first.job
    assert score(trained(1).state_dict()).fid == expected_fid(trained(1))


def test_load_weights_fills_any_model_and_leaves_it_in_eval_mode():
    def build():
        return torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))

    saved = build()
    torch.save({"model": prefixed("module.", saved.state_dict()), "step": 5}, "m.pt")
    loaded = fidfleet.load_weights(build(), Path("m.pt"))
    assert torch.equal(loaded[0].weight, saved[0].weight)
    assert not loaded.training
    with pytest.raises(BadInput, match="does not fit"):
        fidfleet.load_weights(build()[:1], Path("m.pt"))


def test_logs_and_scalar_averages_beside_the_weights_do_not_matter():
    beside = {
        "torch": torch.__version__,
        "history": collections.defaultdict(list, loss=[0.5]),
        "recent": collections.deque([1, 2], maxlen=5),
        "saved": datetime.datetime(2030, 1, 1, tzinfo=datetime.UTC),
        "config": types.SimpleNamespace(epochs=range(3), classes=np.array(["cat"])),
        "ema_decay": torch.tensor(0.99),
    }
    assert score({"gen": trained(0).state_dict(), **beside}).fid == expected_fid(trained(0))


def test_a_list_of_weights_is_chosen_from_by_number():
    both = [trained(seed).state_dict() for seed in (0, 1)]
    assert score(both, options={"key": 1}).fid == expected_fid(trained(1))


def test_tied_weights_and_a_models_own_averages_load():
    def build(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
        model[1].weight = model[0].weight
        model[1].register_buffer("_ema_cluster_size", torch.rand(3))
        return model

    safetensors.torch.save_model(build(0), "tied.safetensors")
    loaded = fidfleet.load_weights(build(1), "tied.safetensors")
    torch.testing.assert_close(loaded.state_dict(), build(0).state_dict())


def test_a_folder_with_one_weights_file_is_scored():
    Path("g.pt").mkdir()
    safetensors.torch.save_file(trained(0).state_dict(), "g.pt/model.safetensors")
    assert score(None).fid == expected_fid(trained(0))


@pytest.mark.parametrize(
    "save_average",
    [
        lambda model: dict(model.named_parameters()),
        lambda model: {n.replace(".", ""): p for n, p in model.named_parameters()},
        lambda model: ExponentialMovingAverage(model.parameters(), 0.9).state_dict(),
    ],
)
def test_an_average_of_parameters_takes_the_raw_batch_norm_statistics(save_average):
    raw, average = trained(0, channels=1), trained(1, channels=1)
    both = {"gen": raw.state_dict(), "ema": save_average(average)}
    with pytest.raises(BadInput, match="several sets"):
        score(both)
    raw.load_state_dict(dict(average.named_parameters()), strict=False)
    assert score(None, options={"key": "ema"}).fid == expected_fid(raw)


def test_generators_of_different_sizes_are_both_offered():
    both = {"wide": DCGAN(9, 4).state_dict(), "narrow": trained(0).state_dict()}
    with pytest.raises(BadInput, match="wide, narrow"):
        score(both)
    assert score(None, options={"key": "narrow"}).fid == expected_fid(trained(0))


def test_a_layer_that_the_dcgan_lacks_is_refused():
    with pytest.raises(BadInput, match=r"does not fit DCGAN.*label_emb\.weight"):
        score(trained(0).state_dict() | {"label_emb.weight": torch.ones(10, 6)})


@pytest.mark.parametrize("stride", [0, 1])
def test_sizes_that_the_file_cannot_hold_are_refused_before_a_model_is_built(stride):
    with torch.device("meta"):
        huge = DCGAN(latent=10_000, hidden=10_000).state_dict()  # 180 GB
    stored = torch.zeros(130_000)
    with pytest.raises(BadInput, match="far larger model"):
        score({name: stored.as_strided(t.shape, [stride] * t.ndim) for name, t in huge.items()})
