"""Any component on any base gives the pixels that diffusers gives, or is refused."""

import json
import shutil
from pathlib import Path

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny_models
import tiny_pipelines as tiny
from fidfleet import BadInput
from fidfleet_storage.errors import WorkerUnusable
from making import write_files
from tiny_pipelines import directly, fine_tune, loaded, same, through_fidfleet


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


@pytest.fixture
def sd():
    pipeline = tiny.sd()
    pipeline.save_pretrained("base")
    return pipeline


@pytest.mark.parametrize("make", [tiny.sdxl, tiny.sd3, tiny.flux, tiny.pixart, tiny.dit])
def test_a_pipeline_and_its_fine_tuned_parts_give_the_pixels_of_diffusers(make):
    pipeline = make()
    pipeline.save_pretrained("base")
    before = directly(pipeline)
    assert same(through_fidfleet(pipeline, "base"), before)
    models = [name for name, part in pipeline.components.items() if hasattr(part, "parameters")]
    denoiser_first = sorted(models, key=lambda name: name not in ("unet", "transformer"))
    for name in denoiser_first:
        fine_tune(getattr(pipeline, name)).save_pretrained(f"tuned/{name}")
        expected = directly(pipeline)
        assert not same(expected, before), name
        if name == denoiser_first[0]:
            assert same(through_fidfleet(pipeline, f"tuned/{name}", base="base"), expected)
        before = expected
    assert same(through_fidfleet(pipeline, "tuned", base="base"), expected)
    pipeline.save_pretrained("whole")
    assert same(through_fidfleet(pipeline, "whole", base="base"), expected)


@pytest.mark.parametrize("name", ["vae", "text_encoder", "tokenizer", "scheduler"])
def test_a_components_own_folder_finds_its_place(sd, name):
    before = directly(sd)
    if name == "tokenizer":
        sd.tokenizer.model_max_length = 3
    elif name == "scheduler":
        sd.scheduler = diffusers.EulerDiscreteScheduler.from_config(sd.scheduler.config)
    else:
        fine_tune(getattr(sd, name))
    getattr(sd, name).save_pretrained("mine")
    found = through_fidfleet(sd, "mine", base="base")
    assert same(found, directly(sd)) and not same(found, before)


def test_an_encoder_that_fits_two_places_is_refused():
    pipeline = tiny.sd3()
    pipeline.save_pretrained("base")
    with pytest.raises(BadInput, match="could be text_encoder or text_encoder_2"):
        loaded("base/text_encoder_2", base="base")


def test_each_pair_of_raw_and_ema_weights_must_be_chosen_from(sd):
    sd.unet.save_pretrained("run/unet")
    sd.text_encoder.save_pretrained("run/text_encoder")
    fine_tune(sd.unet).save_pretrained("run/unet_ema")
    expected = directly(sd)
    fine_tune(sd.text_encoder).save_pretrained("run/text_encoder_ema")
    with pytest.raises(BadInput, match="text_encoder and text_encoder_ema"):
        loaded("run", base="base", key="unet_ema")
    assert same(through_fidfleet(sd, "run", base="base", key="unet_ema,text_encoder"), expected)
    with pytest.raises(BadInput, match="Unknown key"):
        loaded("base", key="unet_ema")


def test_a_part_with_no_place_on_the_base_is_refused(sd):
    transformer = tiny.dit().transformer
    transformer.save_pretrained("tuned/transformer")
    for checkpoint in "tuned", "tuned/transformer":
        with pytest.raises(BadInput, match="has no place"):
            loaded(checkpoint, base="base")
    transformer.save_pretrained("misnamed/unet")
    with pytest.raises(BadInput, match="is a DiTTransformer2DModel"):
        loaded("misnamed", base="base")
    with pytest.raises(BadInput, match="Give the rest with --asset base"):
        loaded("tuned/transformer")


@pytest.mark.parametrize("part", ["unet", "text_encoder"])
def test_missing_and_unexpected_tensors_are_refused(sd, part):
    (file,) = Path("base", part).glob("*.safetensors")
    tensors = {key: value.clone() for key, value in load_file(file).items()}
    save_file(tensors | {"extra.weight": torch.ones(1)}, file)
    with pytest.raises(BadInput, match=r"match nothing: extra\.weight"):
        loaded("base")
    dropped, _ = tensors.popitem()
    save_file(tensors, file)
    with pytest.raises(BadInput, match=f"lacks {dropped}"):
        loaded("base")


def test_a_published_pipelines_other_files_are_counted(sd):
    sd.save_pretrained("base", variant="fp16")
    sd.vae.save_pretrained("base/vae", safe_serialization=False)
    others = ["README.md", "grid.png", "v1-5-pruned.ckpt", "unet/model.onnx", "optimizer.bin"]
    write_files(Path("base"), dict.fromkeys(others, "unread"))
    save_file({"model.diffusion_model.out.weight": torch.ones(1)}, "base/mine.safetensors")
    assert same(through_fidfleet(sd, "base"), directly(sd))
    (note,) = loaded("base").notes
    for count in "2 not weights", "2 single-file", "1 training state", "5 weights in another":
        assert count in note
    save_file({"conv_in.weight": torch.ones(1)}, "base/mine.safetensors")
    with pytest.raises(BadInput, match=r"no component would load: mine\.safetensors"):
        loaded("base")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ema.pt", "no component would load"),
        ("unet/ema.safetensors", "no component would load"),
        ("my_lora.safetensors", "--asset lora=FILE"),
        ("learned_embeds.safetensors", "textual-inversion"),
        ("unet/model.safetensors", "exactly one set of weights"),
        ("controlnet/diffusion_pytorch_model.safetensors", "has no place"),
    ],
)
def test_unknown_weights_are_refused(name, message):
    tiny.pixels_only().save_pretrained("model")
    write_files(Path("model"), {name: "unread"})
    with pytest.raises(BadInput, match=message):
        loaded("model")


@pytest.mark.parametrize("safe", [True, False])
def test_sharded_variants_load(sd, safe):
    shutil.rmtree("base/unet")
    sd.unet.save_pretrained(
        "base/unet", max_shard_size="40KB", variant="fp16", safe_serialization=safe
    )
    assert same(through_fidfleet(sd, "base", variant="fp16"), directly(sd))
    with pytest.raises(BadInput, match="Give --option variant=fp16"):
        loaded("base")


def test_sdxl_has_no_watermark_where_the_package_is_installed(monkeypatch):
    tiny.sdxl().save_pretrained("model")
    module = diffusers.pipelines.stable_diffusion_xl.pipeline_stable_diffusion_xl
    monkeypatch.setattr(module, "is_invisible_watermark_available", lambda: True)
    monkeypatch.setattr(module, "StableDiffusionXLWatermarker", object, raising=False)
    assert diffusers.DiffusionPipeline.from_pretrained("model").watermark is not None
    assert loaded("model").pipeline.watermark is None


def test_captions_are_cleaned_only_on_request(monkeypatch):
    pipeline = tiny.pixart()
    pipeline.save_pretrained("model")
    monkeypatch.setattr(tiny, "PROMPTS", ["a <b>cat</b>", "a dog"])
    raw, cleaned = directly(pipeline), directly(pipeline, clean_caption=True)
    assert not same(raw, cleaned)
    assert same(through_fidfleet(pipeline, "model"), raw)
    assert same(through_fidfleet(pipeline, "model", clean_caption=True), cleaned)
    monkeypatch.setattr(diffusers.utils, "is_ftfy_available", lambda: False)
    with pytest.raises(WorkerUnusable, match="ftfy"):
        loaded("model", clean_caption=True)


def test_a_t5_tokenizer_needs_only_its_sentencepiece_model():
    pipeline = tiny.pixart()
    pipeline.save_pretrained("model")
    shutil.rmtree("model/tokenizer")
    tiny.write_t5_tokenizer(Path("model/tokenizer"))
    assert same(through_fidfleet(pipeline, "model"), directly(pipeline))
    Path("model/tokenizer/spiece.model").rename("outside.model")
    edit("model/tokenizer/tokenizer_config.json", vocab_file=str(Path("outside.model").resolve()))
    with pytest.raises(BadInput, match="no vocabulary"):
        loaded("model")


def test_an_option_that_would_do_nothing_is_refused_or_noted():
    tiny.dit().save_pretrained("dit")
    with pytest.raises(BadInput, match="DiTPipeline does not take height, width"):
        loaded("dit", height=32, width=32)
    with pytest.raises(BadInput, match="no LoRA to scale"):
        loaded("dit", lora_scale=0.5)
    with pytest.raises(BadInput, match="variant fp16"):
        loaded("dit", variant="fp16")
    tiny.flux().save_pretrained("schnell")
    assert "guidance has no effect" in loaded("schnell", guidance=2).notes[-1]


class Explosive:
    def __reduce__(self):
        return open, ("exploded", "w")


@pytest.mark.parametrize(
    ("part", "name"), [("unet", "diffusion_pytorch_model"), ("text_encoder", "pytorch_model")]
)
def test_a_pickle_runs_nothing(sd, part, name):
    next(Path("base", part).glob("*.safetensors")).unlink()
    torch.save({"weight": Explosive()}, f"base/{part}/{name}.bin")
    with pytest.raises(BadInput, match=f"{part}/ in --checkpoint cannot be loaded"):
        loaded("base")
    assert not Path("exploded").exists()


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("model_index.json", {"unet": ["diffusers", "AutoModel"]}, "own code"),
        ("model_index.json", {"tokenizer": ["transformers", "AutoTokenizer"]}, "own code"),
        ("model_index.json", {"vae": ["diffusers", "DiffusionPipeline"]}, "own code"),
        ("text_encoder/config.json", {"attn_implementation": "someone/kernel"}, "own code"),
        ("text_encoder/config.json", {"transformers_weights": "../x.safetensors"}, "other files"),
        ("tokenizer/tokenizer_config.json", {"vocab": "../vocab.json"}, "other files"),
        ("tokenizer/tokenizer_config.json", {"fast_tokenizer_files": ["../t.json"]}, "other files"),
    ],
)
def test_a_configuration_cannot_reach_code_or_other_files(sd, file, changes, message):
    edit(f"base/{file}", **changes)
    with pytest.raises(BadInput, match=message):
        loaded("base")


def test_a_tokenizers_settings_cannot_swap_in_a_vocabulary_from_elsewhere(sd):
    Path("other.json").write_text("not to be read")
    outside = dict.fromkeys(["tokenizer_file", "vocab_file"], str(Path("other.json").resolve()))
    edit("base/tokenizer/tokenizer_config.json", **outside)
    Path("base/tokenizer/special_tokens_map.json").write_text(json.dumps(outside))
    assert same(through_fidfleet(sd, "base"), directly(sd))


def test_an_auto_map_is_never_followed(sd):
    write_files(Path("base/text_encoder"), {"mine.py": "open('exploded', 'w')"})
    edit("base/text_encoder/config.json", auto_map={"AutoModel": "mine.M", "AutoConfig": "mine.C"})
    assert same(through_fidfleet(sd, "base"), directly(sd))
    assert not Path("exploded").exists()


def test_an_index_cannot_name_shards_outside_its_folder():
    tiny_models.unet().save_pretrained("unet", max_shard_size="20KB")
    shard = min(Path("unet").glob("*.safetensors"))
    shard.rename(shard.name)
    (index,) = Path("unet").glob("*.index.json")
    index.write_text(index.read_text().replace(shard.name, f"../{shard.name}"))
    with pytest.raises(BadInput, match="must list the shards beside it"):
        loaded("unet")
