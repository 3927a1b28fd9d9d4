"""Applies LoRAs to a pipeline, and refuses any that has a tensor that matches no layer."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from safetensors import safe_open

from fidfleet_storage.errors import BadInput
from fidfleet_workers.generators.diffusion import adapters
from fidfleet_workers.generators.diffusion.adapters import Tensors
from fidfleet_workers.generators.diffusion.components import reported_as_load_error
from fidfleet_workers.generators.diffusion.folders import first_few
from fidfleet_workers.generators.diffusion.layout import Lora

# A LoRA adds `up @ down` to a layer. Each trainer has its own names for the two matrices.
_UP = re.compile(r".*(lora_B|lora[\w.]*[._]up)(\.\w+)?\.weight")
_OTHER = re.compile(
    r".*((lora_A|lora[\w.]*[._]down)(\.\w+)?\.weight|lora_B\.bias|\.alpha"
    r"|lora_magnitude_vector(\.weight)?)"
)


def apply_loras(
    pipeline: Any, loras: Sequence[Lora], roots: Mapping[str, Path], scale: float
) -> None:
    """Apply all the LoRAs to the pipeline in place, each at strength `scale`.

    `roots` maps each input's role, such as "checkpoint" or "lora", to its local path.
    """
    names = [f"fidfleet{number}" for number in range(len(loras))]
    for lora, name in zip(loras, names, strict=True):
        with reported_as_load_error(lora.source.label(lora.file)):
            _apply(pipeline, lora, roots[lora.source.role] / lora.file, name)
    for model in adapters.models_of(pipeline).values():
        model.eval()  # new layers start in training mode, with their dropout on
        for layer in model.modules():
            if isinstance(layer, LoraLayer):
                layer.set_adapter(names)
                for name in names:
                    layer.set_scale(name, scale)


def _apply(pipeline: Any, lora: Lora, path: Path, name: str) -> None:
    """Detect a LoRA's format, and load it as the adapter `name`."""
    label = lora.source.label(lora.file)
    tensors, settings = _read(path)
    if not any("lora" in key for key in tensors):
        raise BadInput(
            f"{label} is a single weights file, but not a LoRA. Load it in diffusers (with "
            "from_single_file or load_textual_inversion), and give what save_pretrained writes."
        )
    subfolder = lora.subfolder
    if lora.config:
        tensors = {key.removeprefix("base_model.model."): value for key, value in tensors.items()}
        adapters.inject(pipeline, subfolder, tensors, lora.source.json(lora.config), name, label)
        return
    if any(key.startswith("base_model.model.") for key in tensors):
        raise BadInput(
            f"{label} was saved by peft, which keeps its strength in adapter_config.json. Give "
            "the folder that holds both files."
        )
    if unmatched := [key for key in tensors if not (_UP.fullmatch(key) or _OTHER.fullmatch(key))]:
        raise _unmatched_error(label, unmatched)
    models = adapters.models_of(pipeline)
    if any(any(adapters.layer_matches(model, tensors)) for model in models.values()):
        adapters.inject(pipeline, subfolder, tensors, settings, name, label)  # save_lora_adapter
    elif hasattr(pipeline, "load_lora_weights"):
        _load_with_diffusers(pipeline, path, tensors, name, label)
    else:
        if unmatched := [key for key in tensors if key.partition(".")[0] not in models]:
            raise _unmatched_error(label, unmatched)
        for target in models:
            if own := _with_prefix(target, tensors):
                adapters.inject(pipeline, target, own, _with_prefix(target, settings), name, label)


def _read(path: Path) -> tuple[Tensors, dict[str, Any]]:
    """Read a LoRA's tensors, and the LoraConfig that diffusers keeps in the file's header."""
    if path.suffix != ".safetensors":
        return dict(torch.load(path, map_location="cpu", weights_only=True)), {}
    with safe_open(path, "pt") as file:
        settings = json.loads((file.metadata() or {}).get("lora_adapter_metadata", "{}"))
        return {key: file.get_tensor(key) for key in file.keys()}, settings  # noqa: SIM118


def _with_prefix(component: str, named: Mapping[str, Any]) -> dict[str, Any]:
    """Select the entries whose keys start with the component's name, and strip that prefix."""
    prefix = f"{component}."
    return {k.removeprefix(prefix): value for k, value in named.items() if k.startswith(prefix)}


def _load_with_diffusers(
    pipeline: Any, path: Path, tensors: Tensors, name: str, label: str
) -> None:
    """Load a LoRA with `load_lora_weights`, and check that all of it was used.

    Diffusers converts many trainers' formats, but only warns about tensors that it drops.
    """
    ups = sum(bool(_UP.fullmatch(key)) for key in tensors)
    downs = sum(bool(re.search(r"(lora_A|down)(\.\w+)?\.weight$", key)) for key in tensors)
    if ups != downs:
        raise BadInput(
            f"{label} is incomplete: it has {downs} down and {ups} up matrices. Save it again."
        )
    if path.suffix == ".safetensors":  # load by path, so that diffusers reads the header's settings
        pipeline.load_lora_weights(str(path.parent), weight_name=path.name, adapter_name=name)
    else:
        pipeline.load_lora_weights(dict(tensors), adapter_name=name)
    loaded = {
        f"{component}.{key}": value
        for component, model in adapters.models_of(pipeline).items()
        for key, value in model.named_parameters()
        if f".{name}." in key
    }
    if empty := [key.replace(f".{name}", "") for key, value in loaded.items() if value.is_meta]:
        raise BadInput(f"{label} is incomplete: it lacks {first_few(empty)}. Save it again.")
    # Conversion renames tensors and splits fused layers, but keeps every value of the up matrices.
    given, used = (
        sum(value.numel() for key, value in each.items() if _UP.fullmatch(key))
        for each in (tensors, loaded)
    )
    count = sum(not key.endswith(".alpha") for key in tensors)
    if given != used or len(loaded) < count:
        layers = {_layer(key) for key in loaded}
        raise _unmatched_error(label, [key for key in tensors if _layer(key) not in layers])


def _layer(key: str) -> str:
    return key.partition(".lora")[0].replace(".text_model.", ".")


def _unmatched_error(label: str, keys: list[str]) -> BadInput:
    names = first_few(keys)
    return BadInput(
        f"{label} has tensors that match no layer of this pipeline{names and f' ({names})'}. Give "
        "the pipeline that it was trained on, or merge it into its model and give that."
    )
