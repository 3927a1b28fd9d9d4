"""What the planner learns of a diffusers request without reading its weights."""

import shutil
import subprocess
import sys

import diffusers
import peft
import pytest

import tiny_pipelines as tiny
from fidfleet import BadInput
from fidfleet_workers.generators.diffusion.planning import (
    LocalFolder,
    check_options,
    check_request,
    correction,
    should_copy,
)

SCHEDULE = "scheduler/scheduler_config.json"

# The checkpoint, its assets and options, and words of the correction if the first loader erred.
REQUESTS = [
    *((name, {}, {}, None) for name in ("sd", "sd3", "dit", "pixels", "flat", "pixels/unet")),
    ("sd", {}, {"scheduler": "euler", "guidance": 3}, None),
    ("pixels", {}, {"scheduler": "dpm", "key": "unet"}, None),
    ("pixels", {"schedule": f"sd/{SCHEDULE}"}, {}, None),
    ("pixels", {"base": "flat"}, {}, None),
    ("sd/unet", {"base": "sd"}, {}, None),
    ("unet+scheduler", {"base": "sd"}, {}, None),
    ("sd3", {}, {"scheduler": "FlowMatchHeunDiscreteScheduler"}, None),
    ("sd3+solver", {}, {"scheduler": "unipc"}, None),
    ("unet+default", {}, {}, None),
    ("sd+readme", {}, {}, None),
    ("dit", {}, {"scheduler": "dpm"}, None),
    # It refused these, so no result of theirs is stored.
    ("lora", {"base": "sd"}, {}, None),
    ("sd", {"lora": "lora"}, {}, None),
    ("sd/text_encoder", {"base": "sd"}, {}, None),
    ("sd3", {"base": "sd3"}, {}, None),
    ("sd3/transformer", {"base": "sd3"}, {}, "transformer was ignored"),
    ("dit/transformer", {"base": "dit"}, {}, "transformer was ignored"),
    ("dit/vae", {"base": "dit"}, {}, "vae was ignored"),
    ("unet+text_encoder", {"base": "sd"}, {}, "text_encoder was ignored"),
    ("sd", {"base": "sd"}, {}, "text_encoder, tokenizer, vae was ignored"),
    *((name, {"base": "pixels"}, {}, "scheduler was not") for name in ("as_ddim", "relabelled")),
    ("outdated", {"base": "sd"}, {}, "scheduler was not"),
    ("sd+lora", {}, {}, "LoRA was ignored"),
    ("sd/unet", {"base": "sd+lora"}, {}, "LoRA was ignored"),
    ("unet+config", {}, {}, "scheduler_config.json was ignored"),
    ("sd3", {}, {"scheduler": "euler"}, "flow-matching"),
    ("sd3", {}, {"scheduler": "DPMSolverMultistepScheduler"}, "flow-matching"),
    ("sd3+solver", {}, {"scheduler": "FlowMatchEulerDiscreteScheduler"}, "flow-matching"),
    ("sd3", {}, {"scheduler": "ddim"}, "should have been refused"),
    ("sd3", {"schedule": f"sd/{SCHEDULE}"}, {}, "should have been refused"),
    ("dit", {}, {"scheduler": "euler"}, "should have been refused"),
    ("dit+ema", {}, {}, "should have been refused"),
    ("sd/unet", {"base": "dit"}, {}, "should have been refused"),
]


def write_checkpoints(root):
    for make in tiny.sd, tiny.sd3, tiny.dit:
        make().save_pretrained(root / make.__name__)
    tiny.pixels_only().save_pretrained(root / "pixels")
    unet = tiny.sd().unet
    unet.add_adapter(tiny.lora_config(lora_alpha=2))
    layers = peft.get_peft_model_state_dict(unet)
    diffusers.StableDiffusionPipeline.save_lora_weights(root / "lora", layers)
    for name, pieces in {
        "flat": {"pixels/unet": "", "pixels/scheduler": ""},
        "unet+scheduler": {"sd/unet": "unet", "pixels/scheduler": "scheduler"},
        "unet+text_encoder": {"sd/unet": "unet", "sd/text_encoder": "text_encoder"},
        "unet+config": {"pixels/unet": "", "sd/scheduler": ""},
        "unet+default": {"pixels/unet": "", "pixels/scheduler": ""},
        "sd+lora": {"sd": "", "lora": ""},
        "sd+readme": {"sd": ""},
        "sd3+solver": {"sd3": ""},
        "as_ddim": {"pixels": ""},
        "relabelled": {"pixels": "", "dit/scheduler": "scheduler"},
        "outdated": {"sd/unet": "unet"},
        "dit+ema": {"dit": "", "dit/transformer": "transformer_ema"},
    }.items():
        for piece, place in pieces.items():
            shutil.copytree(root / piece, root / name / place, dirs_exist_ok=True)
    shutil.copy(root / "pixels/model_index.json", root / "flat")
    shutil.copy(root / "sd/model_index.json", root / "outdated")
    type(tiny.sd().scheduler)(steps_offset=0).save_pretrained(root / "outdated/scheduler")
    index = root / "as_ddim/model_index.json"
    index.write_text(index.read_text().replace("DDPMPipeline", "DDIMPipeline"))
    for name in "README.md", "v1-5-pruned.ckpt":
        (root / "sd+readme" / name).write_text("unread")
    diffusers.DPMSolverMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    ).save_pretrained(root / "sd3+solver/scheduler")
    index = root / "sd3+solver/model_index.json"
    index.write_text(index.read_text().replace("FlowMatchEulerDiscrete", "DPMSolverMultistep"))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    write_checkpoints(folder)
    return folder


class WithoutWeights(LocalFolder):
    def read(self, name):
        assert (self.path / name).suffix == ".json"
        return super().read(name)


@pytest.mark.parametrize(("checkpoint", "assets", "options", "words"), REQUESTS)
def test_only_wrong_scores_are_corrected(root, checkpoint, assets, options, words):
    folders = {name: WithoutWeights(root / path) for name, path in assets.items()}
    found = correction(WithoutWeights(root / checkpoint), folders, options)
    assert found is None if words is None else words in found


def test_a_request_is_checked_without_its_weights(root):
    check_request(WithoutWeights(root / "sd3"), {}, {"scheduler": "dpm"})
    with pytest.raises(BadInput, match="transformer and transformer_ema"):
        check_request(WithoutWeights(root / "dit+ema"), {}, {})


@pytest.mark.parametrize(
    "options",
    [
        *({"guidance": value} for value in ("7,5", -1, float("nan"), True)),
        *({"steps": value} for value in (0, 2.5, "many")),
        {"dtype": "half"},
        {"height": 64},
        {"height": 0, "width": 0},
        {"lora_scale": [1]},
        {"clean_caption": "yes"},
        {"scheduler": "dpm2"},
        {"variant": 16},
    ],
    ids=str,
)
def test_an_impossible_option_is_refused_by_name(options):
    check_options({"steps": 50.0, "guidance": 0, "dtype": "bfloat16", "lora_scale": -1})
    with pytest.raises(BadInput, match=next(iter(options))):
        check_options(options)


def test_the_files_that_make_a_checkpoints_id():
    left_out = ["optimizer.bin", "random_states_0.pkl", "logs/events", "checkpoint-5/unet/a.json"]
    kept = [SCHEDULE, "README.md", "sampler.bin", "unet/optimizer.bin"]
    assert list(filter(should_copy, left_out + kept)) == kept


def test_planning_imports_neither_torch_nor_diffusers():
    modules = (
        "fidfleet_workers.generators.diffusion.planning, fidfleet_workers.generators.diffusion.hub"
    )
    program = f"import sys, {modules}; sys.exit(bool({{'torch', 'diffusers'}} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
