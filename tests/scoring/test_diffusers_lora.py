"""A LoRA gives the pixels of the model that it was trained in, or is refused."""

import json
import shutil
from pathlib import Path

import diffusers
import peft
import pytest
import torch
from diffusers.utils import convert_state_dict_to_diffusers, convert_state_dict_to_kohya
from safetensors.torch import load_file, save_file

import tiny_pipelines as tiny
from fidfleet import BadInput
from tiny_pipelines import directly, loaded, lora_config, same, through_fidfleet

FILE = "lora/pytorch_lora_weights.safetensors"


def trained(make, slots, alpha=2):
    """Saves a base, and then LoRA layers as diffusers' training scripts do."""
    pipeline = make()
    pipeline.save_pretrained("base")
    before, saved = directly(pipeline), {}
    for slot in slots:
        model = getattr(pipeline, slot)
        layers = ["q_proj", "v_proj"] if slot.startswith("text") else tiny.ATTENTION
        model.add_adapter(lora_config(layers, lora_alpha=alpha))
        tensors = peft.get_peft_model_state_dict(model)
        if "unet" in slots:
            tensors = convert_state_dict_to_diffusers(tensors)
        saved[f"{slot}_lora_layers"] = tensors
        if alpha != 2:
            saved[f"{slot}_lora_adapter_metadata"] = model.peft_config["default"].to_dict()
    pipeline.save_lora_weights("lora", **saved)
    assert not same(directly(pipeline), before)
    return pipeline


@pytest.mark.parametrize(
    ("make", "slots", "alpha"),
    [
        (tiny.sdxl, ["unet", "text_encoder", "text_encoder_2"], 2),
        (tiny.sd3, ["transformer", "text_encoder"], 6),
        (tiny.flux, ["transformer", "text_encoder"], 6),
    ],
)
def test_a_lora_from_diffusers_is_applied(make, slots, alpha):
    pipeline = trained(make, slots, alpha)
    assert same(through_fidfleet(pipeline, "lora", base="base"), directly(pipeline))


def test_a_lora_is_the_same_however_it_is_given():
    pipeline = trained(tiny.sd, ["unet", "text_encoder"])
    expected = directly(pipeline)
    assert same(through_fidfleet(pipeline, FILE, base="base"), expected)
    assert same(through_fidfleet(pipeline, "base", lora="lora"), expected)
    torch.save(load_file(FILE), "style.bin")
    assert same(through_fidfleet(pipeline, "base", lora="style.bin"), expected)
    shutil.copy(FILE, "base")
    assert same(through_fidfleet(pipeline, "base"), expected)
    half = directly(pipeline, cross_attention_kwargs={"scale": 0.5})
    assert same(through_fidfleet(pipeline, "base", lora_scale=0.5), half)
    assert not same(half, expected)
    # Two copies at half strength add up to one.
    assert same(through_fidfleet(pipeline, "base", lora="lora", lora_scale=0.5), expected)


def test_a_lora_in_kohyas_format_is_applied():
    pipeline = trained(tiny.sd, ["unet"])
    tensors = peft.get_peft_model_state_dict(pipeline.unet)
    converted = convert_state_dict_to_kohya({f"unet.{k}": v for k, v in tensors.items()})
    save_file(converted, "kohya.safetensors")
    assert same(through_fidfleet(pipeline, "kohya.safetensors", base="base"), directly(pipeline))


@pytest.mark.parametrize(
    ("make", "slot", "layers", "settings"),
    [
        (tiny.pixart, "transformer", tiny.ATTENTION, dict(lora_dropout=0.5)),
        (tiny.dit, "transformer", tiny.ATTENTION, dict(use_rslora=True)),
        (tiny.sd, "unet", tiny.ATTENTION, dict(use_dora=True)),
        (tiny.sd, "text_encoder", ["v_proj"], {}),
    ],
)
def test_a_lora_from_peft_is_applied_to_the_given_base(make, slot, layers, settings):
    pipeline = make()
    pipeline.save_pretrained("base")
    before = directly(pipeline)
    config = lora_config(layers, lora_alpha=8, **settings)
    peft.get_peft_model(getattr(pipeline, slot), config).save_pretrained("lora")
    path = Path("lora/adapter_config.json")
    elsewhere = {"base_model_name_or_path": str(Path("elsewhere").resolve())}
    path.write_text(json.dumps(json.loads(path.read_text()) | elsewhere))
    found = through_fidfleet(pipeline, "lora", base="base")
    assert same(found, directly(pipeline)) and not same(found, before)
    with pytest.raises(BadInput, match=r"adapter_config\.json"):
        loaded("lora/adapter_model.safetensors", base="base")


def test_a_lora_that_a_model_saved_by_itself_is_applied():
    pipeline = trained(tiny.sd, ["unet"], alpha=6)
    pipeline.unet.save_lora_adapter("own")
    assert same(through_fidfleet(pipeline, "own", base="base"), directly(pipeline))


def test_a_pipeline_with_no_lora_loader_takes_one_too():
    pipeline = tiny.dit()
    pipeline.save_pretrained("base")
    peft.inject_adapter_in_model(lora_config(lora_alpha=2), pipeline.transformer)
    tensors = peft.get_peft_model_state_dict(pipeline.transformer)
    diffusers.FluxPipeline.save_lora_weights("lora", transformer_lora_layers=tensors)
    assert same(through_fidfleet(pipeline, "lora", base="base"), directly(pipeline))


@pytest.mark.parametrize("layer", ["unet.nowhere", "text_encoder.nowhere", "text_encoder_2.fc1"])
def test_tensors_that_match_no_layer_are_refused(layer):
    trained(tiny.sd, ["unet", "text_encoder"])
    stray = {f"{layer}.lora_A.weight": torch.ones(2, 8), f"{layer}.lora_B.weight": torch.ones(8, 2)}
    save_file(load_file(FILE) | stray, "stray.safetensors")
    with pytest.raises(BadInput, match=f"match no layer.*{layer}"):
        loaded("base", lora="stray.safetensors")


def test_what_is_not_a_whole_lora_is_refused():
    trained(tiny.sd, ["unet"])
    with pytest.raises(BadInput, match="Give the rest with --asset base"):
        loaded("lora")
    tensors = load_file(FILE)
    del tensors[min(tensors)]
    save_file(tensors, "half.safetensors")
    with pytest.raises(BadInput, match=r"--checkpoint is incomplete"):
        loaded("half.safetensors", base="base")
    save_file({k: v for k, v in tensors.items() if ".lora.down" in k}, "down.safetensors")
    with pytest.raises(BadInput, match=r"incomplete.* 0 up matrices"):
        loaded("down.safetensors", base="base")
    save_file({"<cat>": torch.ones(1, 8)}, "embedding.safetensors")
    with pytest.raises(BadInput, match="not a LoRA"):
        loaded("embedding.safetensors", base="base")


def test_peft_adapters_of_two_components_are_applied_but_two_of_one_are_refused():
    pipeline = tiny.sd()
    pipeline.save_pretrained("base")
    config = lora_config(modules_to_save=["conv_out"])
    tiny.fine_tune(pipeline.unet.conv_out)
    peft.get_peft_model(pipeline.unet, config).save_pretrained("run/unet")
    adapted = peft.get_peft_model(pipeline.text_encoder, lora_config(["v_proj"]))
    adapted.save_pretrained("run/text_encoder")
    assert same(through_fidfleet(pipeline, "run", base="base"), directly(pipeline))
    shutil.copytree("run/unet", "run/unet_ema")
    with pytest.raises(BadInput, match="several LoRAs"):
        loaded("run", base="base")
