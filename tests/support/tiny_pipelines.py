"""Untrained diffusers pipelines of each common architecture, and ways to fine-tune them."""

import io
import json
import tempfile
from pathlib import Path

import diffusers
import numpy as np
import peft
import sentencepiece
import torch
import transformers

import tiny_models
from fidfleet import Batch
from fidfleet_storage.records.sets import Generator
from fidfleet_workers.generators.diffusion.loader import load

CPU = torch.device("cpu")
PROMPTS = ["a cat", "a dog"]
ATTENTION = ["to_q", "to_v"]


def sd():
    with tempfile.TemporaryDirectory() as folder:
        return tiny_models.text_to_image(Path(folder) / "tokens")


def pixels_only():
    return diffusers.DDPMPipeline(tiny_models.unet(), diffusers.DDPMScheduler())


def write_t5_tokenizer(folder):
    """As T5 was published: a sentencepiece model, and no tokenizer.json."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROMPTS),
        model_writer=model,
        vocab_size=10,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        minloglevel=2,
    )
    folder.mkdir(exist_ok=True)
    (folder / "spiece.model").write_bytes(model.getvalue())
    config = {"tokenizer_class": "T5Tokenizer", "extra_ids": 0, "model_max_length": 8}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _t5(width):
    config = transformers.T5Config(
        vocab_size=16, d_model=width, d_kv=4, d_ff=8, num_layers=1, num_heads=2
    )
    with tempfile.TemporaryDirectory() as folder:
        write_t5_tokenizer(Path(folder))
        tokenizer = transformers.T5Tokenizer.from_pretrained(folder)
    return transformers.T5EncoderModel(config), tokenizer


def _projecting_clip(like):
    config = transformers.CLIPTextConfig(**like.config.to_dict() | {"projection_dim": 8})
    return transformers.CLIPTextModelWithProjection(config)


def _vae(**changes):
    config = {k: v for k, v in tiny_models.vae().config.items() if not k.startswith("_")}
    return diffusers.AutoencoderKL(**config | changes)


def sdxl():
    parts = sd()
    config = {k: v for k, v in parts.unet.config.items() if not k.startswith("_")}
    config |= dict(
        cross_attention_dim=16,
        addition_embed_type="text_time",
        addition_time_embed_dim=2,
        projection_class_embeddings_input_dim=6 * 2 + 8,
    )
    return diffusers.StableDiffusionXLPipeline(
        vae=parts.vae,
        text_encoder=parts.text_encoder,
        text_encoder_2=_projecting_clip(parts.text_encoder),
        tokenizer=parts.tokenizer,
        tokenizer_2=parts.tokenizer,
        unet=diffusers.UNet2DConditionModel(**config),
        scheduler=diffusers.EulerDiscreteScheduler(steps_offset=1),
        add_watermarker=False,
    )


def sd3():
    parts, vae = sd(), _vae(shift_factor=0.1)
    t5, t5_tokenizer = _t5(16)
    return diffusers.StableDiffusion3Pipeline(
        transformer=diffusers.SD3Transformer2DModel(
            sample_size=8,
            patch_size=2,
            in_channels=4,
            out_channels=4,
            num_layers=2,
            attention_head_dim=4,
            num_attention_heads=2,
            joint_attention_dim=16,
            caption_projection_dim=8,
            pooled_projection_dim=16,
            pos_embed_max_size=16,
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=vae,
        text_encoder=_projecting_clip(parts.text_encoder),
        tokenizer=parts.tokenizer,
        text_encoder_2=_projecting_clip(parts.text_encoder),
        tokenizer_2=parts.tokenizer,
        text_encoder_3=t5,
        tokenizer_3=t5_tokenizer,
    )


def flux():
    parts, vae = sd(), _vae(shift_factor=0.1)
    t5, t5_tokenizer = _t5(8)
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        vae=vae,
        text_encoder=parts.text_encoder,
        tokenizer=parts.tokenizer,
        text_encoder_2=t5,
        tokenizer_2=t5_tokenizer,
        transformer=diffusers.FluxTransformer2DModel(
            in_channels=16,
            num_layers=1,
            num_single_layers=1,
            attention_head_dim=8,
            num_attention_heads=1,
            joint_attention_dim=8,
            pooled_projection_dim=8,
            axes_dims_rope=(2, 2, 4),
        ),
    )


_TRANSFORMER = dict(
    sample_size=8, num_layers=1, attention_head_dim=4, num_attention_heads=2, out_channels=8
)


def pixart():
    vae = _vae()
    t5, tokenizer = _t5(8)
    transformer = diffusers.PixArtTransformer2DModel(
        caption_channels=8, cross_attention_dim=8, **_TRANSFORMER
    )
    scheduler = diffusers.DPMSolverMultistepScheduler()
    return diffusers.PixArtAlphaPipeline(tokenizer, t5, vae, transformer, scheduler)


def dit():
    vae = _vae()
    transformer = diffusers.DiTTransformer2DModel(**_TRANSFORMER)
    return diffusers.DiTPipeline(transformer, vae, diffusers.DDIMScheduler(clip_sample=False))


def fine_tune(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for tensor in model.parameters():
            tensor.add_(torch.randn(tensor.shape, generator=generator) * 0.1)
    return model


def lora_config(layers=ATTENTION, **settings):
    """Both matrices start random, as if trained."""
    torch.manual_seed(1)
    return peft.LoraConfig(r=2, target_modules=layers, init_lora_weights=False, **settings)


def batch_for(pipeline_name):
    classes = 2 if pipeline_name == "DiTPipeline" else None
    prompts = None if classes or pipeline_name.startswith(("DDPM", "Consistency")) else PROMPTS
    return Batch(Generator("diffusers", classes=classes), range(2), CPU, prompts)


def options_for(pipeline):
    """Flux makes 256 pixels a side unless told otherwise."""
    size = dict(height=16, width=16) if isinstance(pipeline, diffusers.FluxPipeline) else {}
    return dict(steps=2) | size


def directly(pipeline, **arguments):
    """What diffusers makes of the two samples' prompts or labels, and their seeds."""
    batch, options = batch_for(type(pipeline).__name__), options_for(pipeline)
    inputs = {"prompt": batch.prompts} if batch.prompts else {"class_labels": [0, 1]}
    inputs |= {"num_inference_steps": options.pop("steps")} | options
    if isinstance(pipeline, diffusers.PixArtAlphaPipeline):
        inputs |= dict(clean_caption=False, use_resolution_binning=False)
    for part in pipeline.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    pipeline.set_progress_bar_config(disable=True)
    generators = [torch.Generator().manual_seed(seed) for seed in batch.seeds]
    return pipeline(generator=generators, output_type="np", **inputs | arguments).images


def loaded(checkpoint, **given):
    paths = {name: Path(given[name]) for name in given.keys() & {"base", "lora", "schedule"}}
    return load(Path(checkpoint), CPU, **given | paths)


def through_fidfleet(like, checkpoint, **given):
    """The same two samples from our loader, for a pipeline of the same class as `like`."""
    sampler = loaded(checkpoint, **options_for(like) | given)
    with torch.no_grad():
        return sampler(batch_for(type(like).__name__)).permute(0, 2, 3, 1).numpy()


def same(first, second):
    """Within a fortieth of an 8-bit level: where tensors lie in memory can change rounding."""
    return first.shape == second.shape and np.allclose(first, second, rtol=0, atol=1e-4)
