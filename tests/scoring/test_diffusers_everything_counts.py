"""Change one file, tensor or option of a request: the samples change, or it is refused, or the
part is one that docs/diffusers.md lists under "What cannot matter"."""

import random
import re
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny_pipelines as tiny
from fidfleet import BadInput

# The tensors of "What cannot matter" that this request has.
CANNOT_MATTER = re.compile(
    r"base/unet/.*"  # replaced by the checkpoint's
    r"|.*/vae/.*:(encoder|quant_conv)\..*"  # no image is encoded
    r"|.*(k_proj|to_k)\.bias"  # softmax cancels it
)
OPTIONS = [
    {"steps": 3},
    {"guidance": 2},
    {"scheduler": "euler"},
    {"dtype": "bfloat16"},
    {"variant": "fp16"},
    {"key": "unet_ema"},
    {"height": 32, "width": 32},
    {"lora_scale": 0.5},
    {"clean_caption": True},
]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A fine-tuned UNet and a LoRA, on a base."""
    root, pipeline = tmp_path_factory.mktemp("request"), tiny.sd()
    pipeline.save_pretrained(root / "base")
    tiny.fine_tune(pipeline.unet).save_pretrained(root / "run/unet")
    pipeline.unet.add_adapter(tiny.lora_config(lora_alpha=2))
    pipeline.save_lora_weights(root / "run", peft.get_peft_model_state_dict(pipeline.unet))
    return root, pipeline, tiny.through_fidfleet(pipeline, root / "run", base=root / "base")


def outcome(original, **options):
    _, pipeline, before = original
    try:
        after = tiny.through_fidfleet(pipeline, "run", base="base", **options)
    except BadInput:
        return "refused"
    return "same" if np.array_equal(after, before) else "changed"


@pytest.fixture(autouse=True)
def copy(original, isolated):
    shutil.copytree(original[0], ".", dirs_exist_ok=True)


def test_an_untouched_request_gives_the_same_samples(original):
    assert outcome(original) == "same"


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_every_option_counts(original, options):
    assert outcome(original, **options) != "same"


@pytest.mark.parametrize("seed", range(30))
def test_every_file_and_tensor_counts(original, seed):
    chance = random.Random(seed)
    file = sorted(Path().rglob("*.safetensors"))[seed % 5]
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    name = chance.choice(sorted(tensors))
    change = ["alter", "alter", "drop", "add", "move the file", "copy the file"][seed // 5]
    if change == "alter":
        torch.manual_seed(seed)
        tensors[name] += torch.randn_like(tensors[name])
    elif change == "drop":
        del tensors[name]
    elif change == "add":
        tensors[name.replace(".", ".stray.", 1)] = tensors[name].clone()
    save_file(tensors, file)
    elsewhere = chance.choice([file.parent, Path("run")]) / "other.safetensors"
    if change == "move the file":
        file.rename(elsewhere)
    elif change == "copy the file":
        shutil.copy(file, elsewhere)
    excused = "file" not in change and CANNOT_MATTER.fullmatch(f"{file}:{name}")
    assert outcome(original) != "same" or excused, f"{change}: {file}: {name}"
