"""Loads one component, and refuses it unless its tensors are exactly those of its class."""

import json
import re
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from diffusers.pipelines.pipeline_loading_utils import simple_get_class_obj
from safetensors import safe_open

from fidfleet_storage.errors import BadInput, FidfleetError, WorkerUnusable, describe
from fidfleet_workers.generators.diffusion.folders import first_few
from fidfleet_workers.generators.diffusion.model_index import is_autoencoder
from fidfleet_workers.generators.diffusion.parts import CONFIGS, Part, SelectedFiles
from fidfleet_workers.generators.diffusion.security import custom_code_error
from fidfleet_workers.runtime.devices import is_out_of_memory

# Unused tensors in published models: constant position ids, and a caption embedding for training.
_HARMLESS_TENSORS = re.compile(r"(.*\.)?position_ids|caption_projection\.y_embedding")
# The settings that are passed on from these files. Others could name a file to read, and published
# tokenizers often still name files on their authors' machines.
_TOKENIZER_SETTINGS = {
    CONFIGS["tokenizer"]: re.compile(r".*(?<!_file)(?<!_path)"),
    "special_tokens_map.json": re.compile(r".*_tokens?"),
}


def component_class(library: str, name: str) -> Any:
    """Look up a component's class, allowing only those that ship with diffusers or transformers.

    `library` and `name` are its entry in model_index.json. The Auto classes are refused, because
    they could import custom code.
    """
    shipped = library in ("diffusers", "transformers") or library in dir(diffusers.pipelines)
    if not shipped or re.match("Auto[A-Z]", name):
        raise custom_code_error(f"{library}.{name}")
    try:
        found = simple_get_class_obj(library, name)
    except AttributeError:
        raise WorkerUnusable(
            f"This machine's {library} has no class {name}. Upgrade diffusers and transformers, "
            "or load the model in a generator function and pass --generator MODULE:FUNCTION."
        ) from None
    if not (isinstance(found, type) and hasattr(found, "from_pretrained")) or issubclass(
        found, diffusers.DiffusionPipeline | diffusers.ModularPipeline
    ):
        raise custom_code_error(f"{library}.{name}")
    return found


def load_component(
    part: Part, root: Path, entry: tuple[str, str], dtype: torch.dtype, variant: str | None
) -> tuple[Any, list[str]]:
    """Load one component, and return it with any notes for the result.

    Args:
        part: The component's files.
        root: The local path of the checkpoint or asset that holds them.
        entry: The component's library and class name in model_index.json.
        dtype: The dtype to load a model in.
        variant: The preferred variant of the weights, such as "fp16".
    """
    library, name = entry
    if is_autoencoder(name) and is_autoencoder(part.class_name or ""):
        name = part.class_name or name  # any autoencoder can stand in for another
    wanted = component_class(library, name)
    is_model = issubclass(wanted, torch.nn.Module)
    if is_model != (part.kind == "model"):
        raise BadInput(f"{part.label} does not hold a {name}. Save or download it again.")
    selected = part.select_files(variant)
    with reported_as_load_error(part.label), _isolated_folder(part, root, selected) as folder:
        if is_model:
            return _load_model(wanted, part, folder, selected, dtype)
        if issubclass(wanted, transformers.PreTrainedTokenizerBase):
            _check_vocabulary(wanted, part)
        return wanted.from_pretrained(folder, local_files_only=True, trust_remote_code=False), []


@contextmanager
def reported_as_load_error(label: str) -> Iterator[None]:
    """Convert a library's exception to BadInput about `label`, unless the machine is at fault.

    A missing package becomes WorkerUnusable. Out-of-memory and accelerator errors pass through.
    """
    try:
        yield
    except ImportError as error:
        raise WorkerUnusable(
            f"{label} needs a package ({describe(error)}). Install it here."
        ) from error
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, FidfleetError | torch.AcceleratorError):
            raise
        raise BadInput(
            f"{label} cannot be loaded ({describe(error)[:300]}). Check that it is complete, "
            "holds nothing but tensors, and was made for this pipeline."
        ) from error


@contextmanager
def _isolated_folder(part: Part, root: Path, selected: SelectedFiles) -> Iterator[Path]:
    """Yield a temporary folder of links to the selected files, so that no others can be loaded.

    Tokenizer configurations are copied instead, keeping only what `_TOKENIZER_SETTINGS` allows.
    """
    with tempfile.TemporaryDirectory(prefix="fidfleet-") as name:
        folder = Path(name)
        for file in selected.files:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            if file in _TOKENIZER_SETTINGS:
                settings = part.source.json(part.path(file)).items()
                kept = {k: v for k, v in settings if _TOKENIZER_SETTINGS[file].fullmatch(k)}
                (folder / file).write_text(json.dumps(kept))
            else:
                (folder / file).symlink_to((root / part.path(file)).absolute())
        yield folder


def _check_vocabulary(wanted: Any, part: Part) -> None:
    """Refuse a tokenizer without vocabulary files, which transformers would load as empty."""
    vocabulary = set(wanted.vocab_files_names.values())
    missing = vocabulary - {"tokenizer.json"} - set(part.files)
    needs_json = vocabulary == {"tokenizer.json"} and "tokenizer.model" not in part.files
    if "tokenizer.json" not in part.files and (missing or needs_json):
        raise BadInput(
            f"{part.label} lacks {first_few(missing) or 'tokenizer.json'}, so it has no "
            "vocabulary. Save or download it again."
        )


def _load_model(
    wanted: Any, part: Part, folder: Path, selected: SelectedFiles, dtype: torch.dtype
) -> tuple[Any, list[str]]:
    safe = any(file.endswith(".safetensors") for file in selected.files)
    model, report = wanted.from_pretrained(
        folder,
        dtype=dtype,
        variant=selected.variant,
        use_safetensors=safe,
        local_files_only=True,
        output_loading_info=True,
    )
    unexpected = set(report["unexpected_keys"])
    if selected.index and safe:  # diffusers does not check the shards against their index
        listed = part.shard_of_tensor(selected.index)
        for shard in set(listed.values()):
            with safe_open(folder / shard, "pt") as tensors:
                unexpected |= {key for key in tensors.keys() if listed.get(key) != shard}  # noqa: SIM118
    harmless = set(filter(_HARMLESS_TENSORS.fullmatch, unexpected))
    empty = {name for name, tensor in model.named_parameters() if tensor.is_meta}
    check_tensors(part.label, model, set(report["missing_keys"]) | empty, unexpected - harmless)
    note = f"Tensors of {part.label} left out: {len(harmless)} not used in sampling"
    return model, [f"{note} ({first_few(harmless)})."] if harmless else []


def check_tensors(
    label: str, model: Any, missing: Collection[str], unexpected: Collection[str]
) -> None:
    """Raise BadInput if the weights named `label` had missing or unexpected tensors for `model`."""
    problems = [f"lacks {first_few(missing)}"] if missing else []
    if unexpected:
        problems.append(f"has tensors that match nothing: {first_few(unexpected)}")
    if problems:
        raise BadInput(
            f"{label} does not fit {type(model).__name__}: it {', and '.join(problems)}. Save it "
            "again, or give the pipeline that it was trained from as --asset base."
        )
