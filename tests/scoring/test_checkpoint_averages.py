"""Every common way of saving an EMA can be chosen, and raw weights never stand in for one."""

import re
import shlex
import types
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch_ema import ExponentialMovingAverage

import fidfleet
from fidfleet_workers.checkpoints import default_weights_key
from making import pictures
from saved_models import assert_loads, dotless, net, parameters, prefixed, refusal, saved

RAW, AVERAGE = net(1).state_dict(), net(2).state_dict()
WITH_RAW_BUFFERS = RAW | parameters(net(2))


def offered(message):
    listed = re.search(r"several sets of weights: (.*?)\. Choose", message)[1]
    return [key.rstrip(",") for key in shlex.split(listed)]


def torch_ema(model):
    return ExponentialMovingAverage(model.parameters(), 0.9).state_dict()


def diffusers_ema(model):
    from diffusers.training_utils import EMAModel

    return EMAModel(model.parameters()).state_dict()


def ema_pytorch(model):
    from ema_pytorch import EMA

    return EMA(net(1), ema_model=model).state_dict()


class Tracker:
    def __init__(self, shadow):
        self.decay, self.shadow = 0.9, shadow


def beside_raw(name, save):
    return lambda model: {"model": RAW, name: save(model), "step": 3}


@pytest.mark.parametrize(
    ("save", "expected"),
    [
        (lambda m: {"state_dict": RAW, "state_dict_ema": m.state_dict()}, AVERAGE),  # timm
        (ema_pytorch, AVERAGE),
        (beside_raw("second", lambda m: AveragedModel(m).state_dict()), AVERAGE),
        (beside_raw("ema", torch_ema), WITH_RAW_BUFFERS),
        (beside_raw("averager", diffusers_ema), WITH_RAW_BUFFERS),
        (beside_raw("modelEMA", parameters), WITH_RAW_BUFFERS),
        (beside_raw("avg_param_G", lambda m: list(m.parameters())), WITH_RAW_BUFFERS),
        (beside_raw("tracker", lambda m: Tracker(parameters(m))), WITH_RAW_BUFFERS),
        (
            beside_raw("ema", lambda m: {n: p.numpy() for n, p in parameters(m).items()}),
            WITH_RAW_BUFFERS,
        ),
        (lambda m: RAW | prefixed("ema.", parameters(m)), WITH_RAW_BUFFERS),
        (
            lambda m: {
                "state_dict": prefixed("model.diffusion_model.", RAW)
                | prefixed("model_ema.diffusion_model", dotless(parameters(m)))
                | {"model_ema.decay": torch.tensor(0.9), "betas": torch.ones(5)}
            },
            WITH_RAW_BUFFERS,
        ),
    ],
)
def test_an_average_must_be_chosen_and_every_offered_key_works(save, expected):
    path = saved(save(net(2)))
    raw_key, average_key = offered(refusal(path))
    assert_loads(path, RAW, raw_key)
    assert_loads(path, expected, average_key)
    assert_loads(path, RAW, "raw")
    assert_loads(path, expected, "ema")


def test_ema_means_the_average_inside_ema_pytorchs_state():
    path = saved({"model": RAW, "ema": ema_pytorch(net(2))})
    assert_loads(path, AVERAGE, "ema")


def test_lightnings_weight_averaging_and_its_objects():
    import lightning
    from lightning.pytorch.callbacks import EMAWeightAveraging
    from omegaconf import OmegaConf

    class Training(lightning.LightningModule):
        def __init__(self, generator, config):
            super().__init__()
            self.save_hyperparameters()
            self.generator = generator

        def training_step(self, batch):
            return self.generator(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

    class Snapshot(lightning.Callback):
        """Lightning copies the average into the model when training ends."""

        def on_train_epoch_end(self, trainer, module):
            self.raw = {name: t.clone() for name, t in module.generator.state_dict().items()}
            trainer.save_checkpoint("g.ckpt", weights_only=False)

    training, snapshot = Training(net(1), OmegaConf.create({"lr": [0.1]})), Snapshot()
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        callbacks=[EMAWeightAveraging(decay=0.5), snapshot],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(training, torch.utils.data.DataLoader(torch.randn(12, 4), batch_size=4))
    average = training.generator.state_dict()
    assert not torch.equal(average["fc.weight"], snapshot.raw["fc.weight"])
    assert "The averaged weights are state_dict.generator" in refusal("g.ckpt")
    assert_loads("g.ckpt", average, "ema")
    assert_loads("g.ckpt", snapshot.raw, "current_model_state")

    assert_loads("g.ckpt", prefixed("generator.", average), "ema", Training(net(9), None))


@pytest.mark.parametrize("frozen_here_too", [True, False])
@pytest.mark.parametrize("save", [parameters, lambda model: list(parameters(model).values())])
def test_frozen_parameters_come_from_the_raw_weights(save, frozen_here_too):
    average = net(2, frozen=["fc"])
    path = saved({"model": RAW, "ema": save(average)})
    model = net(9, frozen=["fc"] * frozen_here_too)
    with default_weights_key("ema") as choice:
        assert_loads(path, RAW | parameters(average), model=model)
    assert choice.notes == [
        "Loaded the weights under ema, with 2 parameters and 3 buffers from model, "
        "and ignored 4 other tensors of the checkpoint."
    ]


def test_a_list_that_could_be_of_either_layer_is_not_guessed():
    def build():
        return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))

    raw, average = build().state_dict(), parameters(build()[1])
    path = saved({"model": raw, "ema": list(average.values())})
    assert "requires_grad_(False)" in refusal(path, "ema", build())
    model = build()
    model[0].requires_grad_(False)
    assert_loads(path, raw | prefixed("1.", average), "ema", model)


def test_an_average_alone_loads_only_if_it_is_the_whole_model():
    average = net(2, norm=False)
    assert_loads(saved(torch_ema(average)), average.state_dict(), model=net(9, norm=False))
    assert "lacks mid.running_mean" in refusal(saved(torch_ema(net(2))))


@pytest.mark.parametrize("spell", [dotless, dict])
def test_an_average_of_one_submodule(spell):
    def build(seed):
        return nn.ModuleDict({"model": net(seed), "first_stage": nn.Linear(2, 2)})

    raw = build(1).state_dict()
    path = saved({"state_dict": raw | prefixed("model_ema.", spell(parameters(net(2))))})
    assert offered(refusal(path, model=build(9))) == ["state_dict", "state_dict.model_ema"]
    assert_loads(path, raw | prefixed("model.", parameters(net(2))), "model_ema", build(9))
    assert_loads(path, raw, "state_dict", build(9))


def test_several_averages():
    path = saved({"model": RAW, "ema": {"0.9990": torch_ema(net(2)), "0.5": torch_ema(net(3))}})
    assert "could mean several" in refusal(path, "ema")
    assert_loads(path, WITH_RAW_BUFFERS, "0.9990")
    assert_loads(path, RAW | parameters(net(3)), "ema.0.5")


def test_the_raw_weights_that_supply_the_buffers_are_not_guessed():
    path = saved({"last": RAW, "best": net(3).state_dict(), "ema": parameters(net(2))})
    assert offered(refusal(path)) == ["last", "best", "ema+last", "ema+best"]
    assert_loads(path, WITH_RAW_BUFFERS, "ema+last")


def as_bytes(content):
    with open(saved(content, "inner.pt"), "rb") as file:
        return file.read()


@pytest.mark.parametrize(
    "hidden",
    [
        lambda: {"ema": torch.nn.utils.parameters_to_vector(net(2).parameters())},
        lambda: {"ema": {n: t for n, t in AVERAGE.items() if n != "out.bias"}},
        lambda: {"ema": net(2, norm=False).state_dict()},
        lambda: {"ema": as_bytes(AVERAGE)},
        lambda: {"shadow": {f"p{n}": p for n, p in enumerate(net(2).parameters())}},
        lambda: {"teacher": net(2)},
        lambda: {"hook": types.SimpleNamespace(kept={id(t): t for t in AVERAGE.values()})},
    ],
)
def test_raw_weights_do_not_stand_in_for_what_cannot_be_loaded(hidden):
    (name,) = content = hidden()
    path = saved({"model": RAW} | content)
    assert f"What is under {name} " in refusal(path)
    assert "--option key=model " in refusal(path)
    assert "Choose from: model." in refusal(path, name)
    assert_loads(path, RAW, "model")


def test_a_chosen_key_applies_where_load_weights_is_given_none():
    path = saved({"model": RAW, "ema": AVERAGE})
    with default_weights_key("ema") as choice:
        assert_loads(path, RAW, "model")
        assert not choice.used
        assert_loads(path, AVERAGE)
        assert choice.used
    assert "several sets" in refusal(path)
    with default_weights_key(None) as choice:
        fidfleet.load_weights(net(9), saved({"model": RAW, "step": 3}))
    assert (choice.used, choice.notes) == (False, [])


TWO_FILES = """
import fidfleet
from saved_models import net

def load(checkpoint, device, vae):
    decoder = fidfleet.load_weights(net(0), vae)
    model = fidfleet.load_weights(net(0), checkpoint)
    return lambda batch: decoder(model(batch.noise(4))[:, :4].sin()).sin().view(-1, 3, 2, 2)
"""


def test_a_chosen_key_leaves_a_second_file_with_one_set_alone():
    def score(content, **options):
        return fidfleet.score(
            generator="mine:load",
            checkpoint=saved(content),
            assets={"vae": saved({"model": net(3).state_dict()}, "vae.pt")},
            options=options,
            n=8,
            reference=pictures(8),
        )

    Path("mine.py").write_text(TWO_FILES)
    chosen = score({"net": RAW, "ema": AVERAGE}, key="ema")
    assert chosen.fid == score(AVERAGE).fid != score(RAW).fid
    assert "vae.pt has one set of weights, so key=ema did not apply to it." in chosen.notes
    assert score({"ema": AVERAGE}, key="ema").fid == chosen.fid
    # `raw` and `model` fit the VAE's only set, but choose nothing.
    for content, key in ((RAW, "ema"), ({"ema": AVERAGE}, "raw"), ({"ema": AVERAGE}, "model")):
        with pytest.raises(fidfleet.BadInput, match="Unknown key"):
            score(content, key=key)


def test_a_chosen_key_is_not_waived_for_a_file_with_a_choice_or_a_calls_own_key():
    with default_weights_key("ema"):
        assert_loads(saved({"model": RAW, "ema": AVERAGE}), AVERAGE)
        assert "Unknown key" in refusal(saved({"best": RAW, "last": AVERAGE}))
        assert "Unknown key" in refusal(saved(RAW), "ema")


def test_mmengine_keeps_the_raw_weights_under_the_name_of_the_average():
    swapped = prefixed("module.", RAW) | {"steps": torch.tensor(3)}
    content = {"state_dict": AVERAGE, "ema_state_dict": swapped}
    assert_loads(saved(content), RAW, "ema")  # from any other script, the names mean what they say
    path = saved(content | {"meta": {"epoch": 1}, "message_hub": {"log_scalars": {}}})
    assert "The averaged weights are state_dict." in refusal(path)
    assert_loads(path, AVERAGE, "ema")
    assert_loads(path, RAW, "raw")


def test_ema_chooses_the_network_inside_an_averaged_wrapper():
    from ema_pytorch import EMA

    raw, average = (nn.ModuleDict({"unet": net(seed)}) for seed in (1, 2))
    for diffusion in (raw, average):
        diffusion.register_buffer("betas", torch.ones(10))
    path = saved({"model": raw.state_dict(), "ema": EMA(raw, average).state_dict()})
    assert "does not fit" not in refusal(path)
    assert_loads(path, AVERAGE, "ema")
