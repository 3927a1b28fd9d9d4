"""Injects a LoRA whose tensors follow peft's naming into one model of a pipeline."""

from collections.abc import Mapping
from typing import Any

import peft
import torch
from diffusers.utils import convert_unet_state_dict_to_peft

from fidfleet_storage.errors import BadInput
from fidfleet_workers.generators.diffusion.components import check_tensors
from fidfleet_workers.generators.diffusion.folders import first_few

Tensors = Mapping[str, torch.Tensor]

# Unsafe settings: peft would download base_model_name_or_path, and import megatron_core.
_NEVER_PASSED = ("base_model_name_or_path", "auto_mapping", "megatron_config", "megatron_core")


def models_of(pipeline: Any) -> dict[str, Any]:
    """Return the pipeline's components that are torch modules, by name."""
    return {name: c for name, c in pipeline.components.items() if isinstance(c, torch.nn.Module)}


def layer_matches(model: Any, tensors: Tensors) -> list[bool]:
    """Check, for each of a LoRA's tensors, whether it names a layer of the model."""
    layers = dict(model.named_modules())
    return [key.partition(".lora")[0] in layers for key in _match_clip_names(model, tensors)]


def inject(
    pipeline: Any, hint: str, tensors: Tensors, settings: Mapping[str, Any], name: str, label: str
) -> None:
    """Add a LoRA to the model that it was trained for, or raise BadInput if it does not fit.

    Args:
        pipeline: The pipeline to modify in place.
        hint: The LoRA's subfolder or key prefix. If this names no model of the pipeline, the model
            is identified by its layer names.
        tensors: The LoRA's weights, named relative to that model.
        settings: The fields of its peft LoraConfig. If empty, they are inferred from the tensors.
        name: The adapter name to register it under.
        label: The LoRA's name in error messages.
    """
    if settings.get("peft_type", "LORA") != "LORA":
        raise BadInput(
            f"{label} is a {settings['peft_type']} adapter, and only LoRA is applied. Merge it "
            "with peft's merge_and_unload, and give what save_pretrained writes."
        )
    model = _target_model(pipeline, hint, tensors, label)
    tensors = _match_clip_names(model, tensors)
    if not any(".lora_A" in key for key in tensors):
        tensors = convert_unet_state_dict_to_peft(tensors)
    if settings:
        kept = {key: value for key, value in settings.items() if key not in _NEVER_PASSED}
        config = peft.LoraConfig.from_peft_type(**kept | {"peft_type": "LORA"})
    else:
        config = _config_from_shapes(tensors)
    peft.inject_adapter_in_model(config, model, adapter_name=name)
    expected = peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    # peft saves the frozen weights of an adapted embedding along with it.
    frozen = {key for key in model.state_dict() if ".base_layer." in key}
    unexpected = tensors.keys() - expected.keys() - frozen
    check_tensors(label, model, expected.keys() - tensors.keys(), unexpected)
    peft.set_peft_model_state_dict(model, dict(tensors), adapter_name=name)


def _target_model(pipeline: Any, hint: str, tensors: Tensors, label: str) -> Any:
    models = models_of(pipeline)
    if (component := hint.removesuffix("_lora")) in models:
        return models[component]
    fitting = [name for name, model in models.items() if any(layer_matches(model, tensors))]
    if len(fitting) > 1:  # a UNet and its VAE share a few layer names
        fitting = [name for name in fitting if all(layer_matches(models[name], tensors))] or fitting
    if len(fitting) == 1:
        return models[fitting[0]]
    if fitting:
        raise BadInput(
            f"{label} could be for {' or '.join(fitting)}. Move it into a subfolder with the name "
            "that you mean, and give the folder above it."
        )
    raise BadInput(
        f"{label} has tensors that match no layer of this pipeline ({first_few(tensors)}). Give "
        "the pipeline that it was trained on."
    )


def _match_clip_names(model: Any, tensors: Tensors) -> Tensors:
    """Strip the `text_model.` prefix from tensor names if the model has no such submodule.

    CLIPTextModel's layers were under `text_model` before transformers 5.
    """
    if hasattr(model, "text_model"):
        return tensors
    return {key.removeprefix("text_model."): value for key, value in tensors.items()}


def _config_from_shapes(tensors: Tensors) -> Any:
    """Infer a LoraConfig from the tensors. Each layer's alpha is its rank, as in diffusers."""
    ranks = {
        key.removesuffix(".lora_A.weight"): value.shape[0]
        for key, value in tensors.items()
        if key.endswith(".lora_A.weight")
    }
    patterns = {f"^{layer}": rank for layer, rank in ranks.items()}
    return peft.LoraConfig(
        target_modules=list(ranks),
        rank_pattern=patterns,
        alpha_pattern=patterns,
        use_dora=any("lora_magnitude_vector" in key for key in tensors),
        lora_bias=any(key.endswith("lora_B.bias") for key in tensors),
    )
