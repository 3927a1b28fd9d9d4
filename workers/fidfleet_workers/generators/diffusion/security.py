"""Refuses configurations that would make diffusers or transformers run code or read other files."""

from collections.abc import Iterator, Mapping
from typing import Any

from fidfleet_storage.errors import BadInput
from fidfleet_workers.generators.diffusion.folders import INDEX
from fidfleet_workers.generators.diffusion.parts import Part

# Settings whose values the libraries treat as paths to open.
_FILE_SETTINGS = (
    *("transformers_weights", "configuration_files", "fast_tokenizer_files", "init_inputs"),
    *("vocab", "merges", "gguf_file"),
)


def custom_code_error(name: str) -> BadInput:
    """Build the error for a pipeline that needs the custom class, module or kernel `name`."""
    return BadInput(
        f"This pipeline brings its own code ({name}), which is never run. If you trust it, load "
        "it in a generator function and pass --generator MODULE:FUNCTION."
    )


def check_index(index: Mapping[str, Any]) -> None:
    """Raise BadInput if a model_index.json names a custom pipeline class, or none.

    The components' classes are checked later, by the loader, because that needs diffusers.
    """
    name = index.get("_class_name")
    if isinstance(name, list) and name:
        raise custom_code_error(str(name[0]))
    if not isinstance(name, str):
        raise BadInput(f"{INDEX} names no pipeline class. Save or download the pipeline again.")


def check_part(part: Part) -> None:
    """Raise BadInput if a part's configuration names other files to read or a kernel to run."""
    for setting in _FILE_SETTINGS:
        value = part.config.get(setting)
        # An inline vocabulary, given as a list or a mapping, names no file and is allowed.
        if value and (isinstance(value, str) or setting not in ("vocab", "merges")):
            raise BadInput(
                f"The configuration of {part.label} names other files to read ({setting}), which "
                "is not allowed. Remove that setting, and keep the files under their usual names."
            )
    for setting, value in _settings(part.config):
        # transformers fetches and runs a kernel that is named like a repository on the hub.
        if "_implementation" in setting and "/" in str(value):
            raise custom_code_error(str(value))


def _settings(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield every setting of a configuration, including nested ones."""
    for name, value in config.items():
        yield name, value
        if isinstance(value, dict):
            yield from _settings(value)
