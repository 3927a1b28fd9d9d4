"""Recognises the kinds of file in a checkpoint by their names."""

import re

# These files are not hashed, so changing this pattern changes the id of every affected job.
_TRAINING_STATE = re.compile(
    r"(checkpoint-\d+|logs)/.*|(optimizer|scheduler|random_states|scaler)[^/]*\.(bin|pkl|pt)"
)
_MORE_TRAINING_STATE = re.compile(
    r"(.*/)?(optimizer|scheduler|random_states|scaler|sampler|rng_state|dl_state_dict"
    r"|training_args)(_\d+)?\.(bin|pkl|pt|pth)"
)
OTHER_FRAMEWORK = re.compile(
    r".*\.(onnx|onnx_data|pb|msgpack|h5|flashpack)|(.*/)?openvino_[^/]*|.*\.ml(package|modelc)/.*"
)
"""Models for ONNX, Flax and other frameworks than PyTorch."""

WEIGHTS = re.compile(r".*\.(safetensors|sft|bin|pt|pth|ckpt|pkl|pickle|gguf|distcp)", re.I)
"""Files with an extension that is used for PyTorch weights."""

MODEL_WEIGHTS = re.compile(
    r"(?P<stem>diffusion_pytorch_model|pytorch_model|model)(\.(?P<variant>[\w-]+?))?"
    r"(?P<shard>-\d+-of-\d+)?(\.(?P<late_variant>[\w-]+))?\.(?P<format>safetensors|bin)"
    r"(?P<index>\.index(\.(?P<index_variant>[\w-]+))?\.json)?"
)
"""The file names that save_pretrained gives to weights, their shards and the shard index."""

LORA = re.compile(r"([^/]+/)?(pytorch_lora_weights|adapter_model)\.(safetensors|bin)")
EMBEDDING = re.compile(r"(learned_embeds[^/]*|[^/]*_emb)\.(safetensors|bin|pt)")
TOKENIZER = re.compile(
    r"(tokenizer|tokenizer_config|vocab|added_tokens|special_tokens_map)\.json"
    r"|(merges|vocab)\.txt|(spiece|tokenizer)\.model|chat_template\.jinja"
)
SINGLE_FILE = re.compile(r"[^/]*\.(safetensors|ckpt|gguf)")
PUBLISHED_EXTRA = re.compile(
    r"(vae_1_0|vae_decoder|vae_encoder|vae copy|text_encoders)/.*"
    r"|sd_xl_offset_example-lora_1\.0\.safetensors"
    r"|(?!.*lora)(v1-5-pruned|v2-1_|\d+-(base|v)-ema|sd-v1-|sd_turbo|sd_xl_(base|refiner|turbo)"
    r"|sd3(\.5)?_(medium|large)|flux1-(dev|schnell)|ae(?=\.))[^/]*\.(safetensors|ckpt)"
)
"""Files in the Stable Diffusion and Flux repositories that are for tools other than diffusers."""


def should_copy(relative_name: str) -> bool:
    """Check whether a file of a checkpoint folder should be copied and hashed."""
    return not _TRAINING_STATE.fullmatch(relative_name)


def is_training_state(name: str) -> bool:
    """Check whether a file holds optimizer state, logs or other data used only in training."""
    return not should_copy(name) or bool(_MORE_TRAINING_STATE.fullmatch(name))
