"""Every tensor of a checkpoint is loaded, refused, or of a kind that cannot matter."""

import copy
import logging
import re
import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fidfleet
from fidfleet_workers.checkpoints import WeightsRefused, default_weights_key
from saved_models import assert_loads, dotless, net, parameters, prefixed, refusal, saved

RAW, AVERAGE = dict(net(1).state_dict()), parameters(net(2))


@pytest.mark.parametrize(
    "wrap",
    [dict, lambda s: {"model": s}, lambda s: prefixed("module.", s), lambda s: {"a": s, "ema": s}],
)
@pytest.mark.parametrize(
    "extra",
    [
        {"label_emb.weight": torch.ones(10, 4)},
        {"pos_embed": torch.ones(4)},
        {"logit_scale": torch.tensor(2.0)},
        {"attention.gamma": torch.tensor(0.1)},
        {"step_size": torch.tensor(0.1)},
        {"history_encoder.weight": torch.ones(2, 2)},
    ],
)
def test_a_layer_that_the_model_lacks_is_refused(wrap, extra):
    (name,) = extra
    assert re.search(f"does not fit.*{name}", refusal(saved(wrap(RAW | extra))))


def test_a_part_that_the_model_lacks_is_refused_among_dicts_of_parts():
    parts = {name: layer.state_dict() for name, layer in net(1).named_children()}
    assert_loads(saved(parts | {"disc": nn.Linear(2, 2).state_dict()}), RAW)
    assert "label_emb" in refusal(saved(parts | {"label_emb": {"weight": torch.ones(3, 4)}}))


def optimizer_state(kind=torch.optim.Adam):
    model = net(1)
    optimizer = kind(model.parameters())
    model(torch.randn(3, 4)).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


@pytest.mark.parametrize("wrap", [dict, lambda state: {"module": state}])
def test_training_state_beside_the_weights_is_passed_over_and_counted(wrap):
    beside = {
        "optimizer": optimizer_state(),  # three tensors for each of six parameters
        "global_step": torch.tensor(5.0),
        "num_classes": torch.tensor(10),
        "best_fid": torch.tensor(3.2),
        "fixed_noise": torch.ones(2, 4),
        "rng_state": torch.get_rng_state(),
        "ema_losses": torch.ones(5),
        "discriminator.0.weight": torch.ones(2, 2),
        "grads": AVERAGE,
        "curve_ema": np.ones(8),
    }
    with default_weights_key(None) as choice:
        assert_loads(saved(wrap(RAW) | beside), RAW)
    assert choice.notes == [
        "Loaded the top-level weights and ignored 31 other tensors of the checkpoint."
    ]


@pytest.mark.parametrize("kind", [torch.optim.RMSprop, torch.optim.Adadelta])
def test_an_optimizers_running_averages_are_no_ema_whatever_it_is_called(kind):
    assert_loads(saved({"G": RAW, "G_solver": optimizer_state(kind)}), RAW)


def test_a_logger_among_the_settings_does_not_matter():
    assert_loads(saved({"model": RAW, "args": {"log": logging.getLogger("train")}}), RAW)


def test_an_object_that_holds_the_same_weights_again_does_not_matter():
    model = net(1)
    assert_loads(saved({"state_dict": model.state_dict(), "hparams": {"net": model}}), RAW)
    whole = nn.ModuleDict({"net": model})
    path = saved({"state_dict": whole.state_dict(), "args": types.SimpleNamespace(net=model)})
    assert_loads(path, prefixed("net.", RAW), model=nn.ModuleDict({"net": net(9)}))


@pytest.mark.parametrize(
    ("other", "model"),
    [
        (net(1, norm=False), net(9)),
        (nn.Sequential(nn.Linear(4, 9)), nn.Sequential(nn.Linear(4, 8))),
        (nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8)), nn.Sequential(nn.Linear(4, 8))),
        (nn.Conv2d(1, 2, 3), net(9)),
    ],
)
def test_another_architecture_does_not_fit_however_many_sets_it_has(other, model):
    for average in (other.state_dict(), {"shadow_params": list(other.parameters())}):
        path = saved({"model": other.state_dict(), "ema": average})
        for key in (None, "ema"):
            message = refusal(path, key, model)
            assert "does not fit" in message
            assert "several" not in message


def test_a_part_of_a_larger_network_is_loaded_only_when_asked_for():
    assert "does not fit" in refusal(saved(RAW), model=nn.Linear(4, 8))
    assert_loads("g.pt", net(1).fc.state_dict(), "fc", nn.Linear(4, 8))
    assert "does not fit" in refusal(saved(nn.Sequential(net(1), net(2)).state_dict()))


def test_two_tensors_for_one_place_must_agree():
    assert "different tensors" in refusal(saved(RAW | {"module.fc.bias": torch.zeros(8)}))
    tied = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    path = saved(tied.state_dict())
    tied[1].weight = tied[0].weight
    assert "ties 0.weight and 1.weight" in refusal(path, model=tied)


@pytest.mark.parametrize("key", [None, "model", "model._fsdp_wrapped_module"])
def test_the_prefixes_of_sharded_training_are_dropped(key):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = net(1)
    model.fc = checkpoint_wrapper(model.fc)
    state = dict(model.named_parameters()) | dict(model.named_buffers())
    assert "fc._checkpoint_wrapped_module.weight" in state
    assert_loads(saved({"model": prefixed("_fsdp_wrapped_module.", state)}), RAW, key)


def test_a_model_may_still_adapt_what_it_loads():
    lazy = nn.Sequential(nn.LazyLinear(8))
    assert_loads(saved(net(1)[:1][0].state_dict()), net(1).fc.state_dict(), model=lazy[0])
    model = net(9)
    model.register_load_state_dict_pre_hook(lambda _, state, *rest: state.pop("fc.retired") is None)
    assert_loads(saved(RAW | {"fc.retired": torch.ones(2)}), RAW, model=model)


OTHERS = {"disc": {"0.weight": torch.ones(2, 2)}, "optimizer": {"exp_avg": torch.ones(8, 4)}}
RAW_PARAMETERS = r"(fc|mid|out)\.(weight|bias)"
# For each layout: the checkpoint, the key, and what docs/checkpoints.md says cannot matter in it.
LAYOUTS = {
    "plain": (RAW | {"step": torch.tensor(5)}, None, "step"),
    "wrapped": (prefixed("module.", RAW), None, ""),
    "training": ({"gen": RAW, **OTHERS}, None, "(disc|optimizer)/.*"),
    "timm": ({"raw": RAW, "ema": dict(net(2).state_dict())}, "ema", "raw/.*"),
    "parameters": ({"raw": RAW, "ema": AVERAGE}, "ema", f"raw/{RAW_PARAMETERS}"),
    "list": (
        {"raw": RAW, "ema": {"shadow_params": list(AVERAGE.values())}},
        "ema",
        f"raw/{RAW_PARAMETERS}",
    ),
    "dotless": (RAW | prefixed("model_ema.", dotless(AVERAGE)), "ema", RAW_PARAMETERS),
}


def slots(container, path=""):
    """Each tensor's container, its key there, and its whole path."""
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        if isinstance(value, torch.Tensor):
            yield container, key, f"{path}{key}"
        else:
            yield from slots(value, f"{path}{key}/")


@settings(max_examples=300)
@given(
    layout=st.sampled_from(sorted(LAYOUTS)),
    edit=st.sampled_from(["change", "reshape", "drop", "add"]),
    position=st.integers(0, 19),
    new_name=st.sampled_from(["gain", "extra.weight", "fc.scale", "out.lora.weight"]),
    new_shape=st.sampled_from([(), (8,), (8, 4)]),
)
def test_one_edited_tensor_changes_the_model_or_is_refused(
    layout, edit, position, new_name, new_shape
):
    content, key, harmless = copy.deepcopy(LAYOUTS[layout])
    before = fidfleet.load_weights(net(9), saved(content), key).state_dict()
    places = list(slots(content))
    container, name, path = places[position % len(places)]
    if edit == "change":
        container[name] = container[name] + 1
    elif edit == "reshape":
        container[name] = container[name].new_ones(3, 5)
    elif edit == "drop":
        del container[name]
    elif isinstance(container, list):
        container.insert(name, torch.full(new_shape, 7.0))
    else:
        container[new_name], path = torch.full(new_shape, 7.0), path.removesuffix(name) + new_name
    try:
        after = fidfleet.load_weights(net(9), saved(content), key).state_dict()
    except WeightsRefused:
        return
    changed = any(not torch.equal(before[name], after[name]) for name in before)
    assert changed or re.fullmatch(harmless, path) or path.endswith("num_batches_tracked")
