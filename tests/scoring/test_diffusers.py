"""--generator diffusers."""

import itertools
import json
from pathlib import Path
from unittest import mock

import diffusers
import numpy as np
import pytest
import torch

import fidfleet
import tiny_models
from fidfleet import BadInput
from fidfleet_storage.records.sets import Generator
from making import pictures, write_files

_names = itertools.count()
BATCH = fidfleet.Batch(Generator("diffusers"), range(6), torch.device("cpu"))


def samples(checkpoint, options, **request):
    path = f"samples{next(_names)}.npz"
    fidfleet.score(
        generator="diffusers",
        checkpoint=checkpoint,
        options=options,
        n=6,
        reference=pictures(9),
        save_samples=path,
        **request,
    )
    return np.load(path)["arr_0"].astype(int)


def assert_same_pixels(found, expected):
    """Rounding may flip a few of them."""
    assert np.abs(found - expected).max() <= 1
    assert np.mean(found != expected) < 0.02


def test_a_pixel_model_gives_its_own_pipelines_samples():
    pipeline = diffusers.DDIMPipeline(tiny_models.unet(), diffusers.DDIMScheduler())
    diffusers.DDPMPipeline(pipeline.unet, diffusers.DDPMScheduler()).save_pretrained("model")
    noise = fidfleet.Batch(Generator("diffusers"), range(6), torch.device("cpu")).noise(3, 8, 8)
    with mock.patch("diffusers.pipelines.ddim.pipeline_ddim.randn_tensor", return_value=noise):
        expected = pipeline(6, num_inference_steps=3, output_type="np").images
    assert_same_pixels(
        samples("model", {"scheduler": "ddim", "steps": 3}), np.round(expected * 255)
    )


@pytest.mark.parametrize("scheduler", ["ddpm", "euler-ancestral", "dpm"])
def test_samplers_do_not_depend_on_batches(scheduler):
    diffusers.DDPMPipeline(tiny_models.unet(classes=3), diffusers.DDPMScheduler()).save_pretrained(
        "model"
    )
    options = {"scheduler": scheduler, "steps": 3}
    whole = samples("model", options, classes=3)
    assert_same_pixels(samples("model", options, classes=3, shard_size=4, batch_size=3), whole)
    assert not np.array_equal(samples("model", options, classes=1), whole)


def test_a_training_folder_needs_its_unet_chosen_and_says_what_was_assumed():
    tiny_models.unet(0).save_pretrained("checkpoint-5/unet")
    tiny_models.unet(1).save_pretrained("checkpoint-5/unet_ema")
    diffusers.DDPMPipeline(tiny_models.unet(1), diffusers.DDPMScheduler()).save_pretrained("whole")
    with pytest.raises(BadInput, match="unet and unet_ema"):
        samples("checkpoint-5", {"steps": 2})
    options = {"steps": 2, "key": "unet_ema"}
    assert_same_pixels(samples("checkpoint-5", options), samples("whole", {"steps": 2}))
    request = dict(
        generator="diffusers",
        checkpoint="checkpoint-5",
        options=options,
        n=6,
        reference=pictures(9),
    )
    first = fidfleet.score(**request)
    assert any("no noise schedule" in note for note in first.notes)
    Path("checkpoint-5/optimizer.bin").write_bytes(b"not needed, so not staged")
    assert fidfleet.score(**request).job == first.job
    diffusers.DDPMScheduler(prediction_type="v_prediction").save_pretrained("v")
    other = fidfleet.score(**request, assets={"schedule": "v/scheduler_config.json"})
    assert other.fid != pytest.approx(first.fid)
    assert not any("no noise schedule" in note for note in other.notes)


def test_a_text_pipeline_gets_its_prompts_guidance_and_own_noise(tmp_path):
    pipeline = tiny_models.text_to_image(tmp_path / "tokens")
    pipeline.save_pretrained("model")
    pipeline.unet.save_pretrained("tuned/unet")
    Path("prompts.txt").write_text("a cat\na dog\n")
    generators = [torch.Generator().manual_seed(seed) for seed in BATCH.seeds]
    expected = pipeline(
        ["a cat", "a dog"] * 3,
        num_inference_steps=2,
        guidance_scale=4,
        generator=generators,
        output_type="np",
    ).images
    options = {"steps": 2, "guidance": 4}
    assert_same_pixels(
        samples("model", options, prompts="prompts.txt", batch_size=4), np.round(expected * 255)
    )
    tuned = samples("tuned", options, prompts="prompts.txt", assets={"base": "model"})
    assert_same_pixels(tuned, np.round(expected * 255))
    with pytest.raises(BadInput, match="needs --prompts"):
        samples("model", options)
    with pytest.raises(BadInput, match="Did you mean 'steps'"):
        samples("model", {"step": 2})


@pytest.mark.parametrize("entry", [{"unet": ["mine", "Net"]}, {"_class_name": ["mine", "Pipe"]}])
def test_a_pipelines_own_code_is_never_run(entry):
    diffusers.DDPMPipeline(tiny_models.unet(), diffusers.DDPMScheduler()).save_pretrained("model")
    index = json.loads(Path("model/model_index.json").read_text()) | entry
    code = dict.fromkeys(["mine.py", "unet/mine.py"], "open('exploded', 'w')")
    write_files(Path("model"), code | {"model_index.json": json.dumps(index)})
    with pytest.raises(BadInput, match="own code"):
        samples("model", {"steps": 1})
    assert not Path("exploded").exists()


def test_a_real_hub_model_scores_alike_on_two_workers_at_any_shard_size(
    cluster, cifar, torchvision_weights
):
    cluster.workers(2)
    first, second = (
        fidfleet.score(
            generator="diffusers",
            checkpoint="google/ddpm-cifar10-32",
            options={"scheduler": "ddim", "steps": 3},
            n=8,
            reference=cifar("train", 1),
            protocol="torchvision",
            weights=torchvision_weights,
            shard_size=shard_size,
            **cluster.settings,
        )
        for shard_size in (4, 5)
    )
    assert (second.fid, second.shards.reused) == (pytest.approx(first.fid, rel=1e-4), 0)
    assert len(first.samples.generator.checkpoint.commit) == 40
    assert first.samples.resolutions == {"32x32": 8}


def test_a_model_gives_the_same_samples_however_its_folder_was_saved():
    unet, scheduler = tiny_models.unet(), diffusers.DDPMScheduler(prediction_type="v_prediction")
    diffusers.DDPMPipeline(unet, scheduler).save_pretrained("whole")
    diffusers.DDPMPipeline(unet, scheduler).save_pretrained("variant", variant="fp16")
    unet.save_pretrained("parts/unet")
    scheduler.save_pretrained("parts/scheduler")
    expected, schedule = samples("whole", {"steps": 2}), "parts/scheduler/scheduler_config.json"
    assert_same_pixels(samples("parts", {"steps": 2}), expected)
    assert_same_pixels(samples("parts/unet", {"steps": 2}, assets={"schedule": schedule}), expected)
    assert_same_pixels(samples("variant", {"steps": 2, "variant": "fp16"}), expected)


def test_what_a_pipeline_would_ignore_is_refused():
    diffusers.DDPMPipeline(tiny_models.unet(), diffusers.DDPMScheduler()).save_pretrained("model")
    Path("prompts.txt").write_text("a cat")
    with pytest.raises(BadInput, match="does not take --prompts"):
        samples("model", {"steps": 2}, prompts="prompts.txt")
    with pytest.raises(BadInput, match="both --option height"):
        samples("model", {"height": 32})
