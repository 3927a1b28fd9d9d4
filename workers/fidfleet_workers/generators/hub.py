"""Diffusers pipelines on the Hugging Face Hub, and the check that they bring no code."""

import json
from pathlib import Path

from fidfleet_storage.errors import BadInput, Unfit, describe
from fidfleet_storage.records.sets import HubModel

INDEX = "model_index.json"
INSTALL = "--generator diffusers needs more packages: pip install diffusers transformers accelerate"


def resolve(name: str) -> HubModel:
    """Fix `owner/model` or `owner/model@revision` to a commit."""
    try:
        from huggingface_hub import HfApi
    except ImportError:
        raise Unfit(INSTALL) from None
    repository, _, revision = name.partition("@")
    try:
        commit = HfApi().model_info(repository, revision=revision or None).sha
    except Exception as error:
        raise BadInput(
            f"{name} is neither a folder nor a model that the Hugging Face Hub would show "
            f"({describe(error)[:200]}). Check the name, and HF_TOKEN if it is private."
        ) from error
    return HubModel(repository, str(commit))


def download(model: HubModel, variant: str | None) -> Path:
    try:
        from diffusers import DiffusionPipeline
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise Unfit(INSTALL) from None
    try:
        check_no_code(Path(hf_hub_download(model.repository, INDEX, revision=model.commit)).parent)
        return Path(
            DiffusionPipeline.download(model.repository, revision=model.commit, variant=variant)
        )
    except BadInput:
        raise
    except Exception as error:
        raise Unfit(
            f"Cannot download the pipeline {model.repository} ({describe(error)[:200]}). "
            "Download it yourself and give its folder as --checkpoint."
        ) from error


def check_no_code(folder: Path) -> None:
    """Allow only classes that ship with diffusers and transformers."""
    from diffusers import pipelines

    index = json.loads((folder / INDEX).read_bytes())
    libraries = {
        name: entry[0]
        for name, entry in index.items()
        if isinstance(entry, list) and len(entry) == 2 and isinstance(entry[0], str)
    }
    for name, library in libraries.items():
        shipped = library in ("diffusers", "transformers") or library in dir(pipelines)
        if not shipped or name == "_class_name" or (folder / name / f"{library}.py").exists():
            raise BadInput(
                f"This pipeline brings its own code ({library}), which is never run. If you "
                "trust it, load it in a generator function and pass --generator MODULE:FUNCTION."
            )
