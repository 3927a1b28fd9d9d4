"""The saved files of one pipeline component, and which of them to load."""

import posixpath
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from fidfleet_storage.errors import BadInput
from fidfleet_workers.generators.diffusion.file_kinds import MODEL_WEIGHTS
from fidfleet_workers.generators.diffusion.folders import Source, first_few

Kind = Literal["model", "scheduler", "tokenizer"]
CONFIGS: dict[Kind, str] = {
    "model": "config.json",
    "scheduler": "scheduler_config.json",
    "tokenizer": "tokenizer_config.json",
}


@dataclass(frozen=True)
class SelectedFiles:
    """The files of a part that a job loads.

    Attributes:
        files: Their names, relative to the part's subfolder.
        variant: The variant of the weights, such as "fp16"; None for the plain weights.
        index: The file that lists the shards, if the weights are sharded.
    """

    files: tuple[str, ...]
    variant: str | None = None
    index: str | None = None


@dataclass(frozen=True, eq=False)
class Part:
    """The saved files of one model, scheduler or tokenizer.

    Attributes:
        source: The checkpoint or asset that holds them.
        subfolder: Their subfolder, or "" at the top of the folder.
        kind: The kind of component. Image processors and the like count as tokenizers.
        files: Their names relative to the subfolder, in every format and variant.
    """

    source: Source
    subfolder: str
    kind: Kind
    files: tuple[str, ...]

    @property
    def label(self) -> str:
        """The name of this part in messages, such as "unet/ in --checkpoint"."""
        return self.source.label(self.subfolder and f"{self.subfolder}/")

    @property
    def has_weights(self) -> bool:
        """Whether any of its files holds model weights."""
        return any(map(MODEL_WEIGHTS.fullmatch, self.files))

    def path(self, file: str) -> str:
        """Return the path of one of its files relative to the source folder."""
        return posixpath.join(self.subfolder, file)

    @cached_property
    def config(self) -> dict[str, Any]:
        """Its parsed configuration file, which only a tokenizer may lack."""
        name = CONFIGS[self.kind]
        if name in self.files:
            return self.source.json(self.path(name))
        if self.kind == "tokenizer":
            return {}
        raise BadInput(f"{self.label} has no {name}. Give the folder that save_pretrained wrote.")

    @property
    def class_name(self) -> str | None:
        """The name of the class that saved it, if its configuration records one."""
        config = self.config
        name = config.get("_class_name") or config.get("tokenizer_class")
        if not name and isinstance(architectures := config.get("architectures"), list):
            name = next(iter(architectures), None)
        return name if isinstance(name, str) else None

    def select_files(self, variant: str | None) -> SelectedFiles:
        """Select the files to load: for a model, its configuration and one set of weights.

        Safetensors are preferred to .bin files. A model that lacks `variant` falls back to its
        plain weights, as it does in diffusers.
        """
        if self.kind != "model":
            return SelectedFiles(self.files)
        weights = {file: found for file in self.files if (found := MODEL_WEIGHTS.fullmatch(file))}
        variants = {
            file: found["variant"] or found["late_variant"] or found["index_variant"]
            for file, found in weights.items()
        }
        variant = variant if variant in variants.values() else None
        candidates = [file for file in weights if variants[file] == variant]
        if not candidates:
            others = first_few(set(variants.values()))
            raise BadInput(
                f"{self.label} has weights only as a variant. Give --option variant={others}."
                if others
                else f"{self.label} has no weights for PyTorch. Save or download it again."
            )
        safe = [file for file in candidates if weights[file]["format"] == "safetensors"]
        candidates = safe or candidates
        configs = tuple(file for file in self.files if file not in weights)
        shards = {file for file in candidates if weights[file]["shard"]}
        whole = [file for file in candidates if file not in shards]
        stems = {weights[file]["stem"].startswith("diffusion") for file in weights}
        if len(whole) != 1 or len(stems) > 1 or (shards and not weights[whole[0]]["index"]):
            raise BadInput(
                f"{self.label} does not hold exactly one set of weights "
                f"({first_few(list(weights))}). Save it again into an empty folder."
            )
        index = whole[0] if weights[whole[0]]["index"] else None
        if index and (mismatch := shards ^ set(self.shard_of_tensor(index).values())):
            raise BadInput(
                f"{self.source.label(self.path(index))} must list the shards beside it and no "
                f"others, but differs in {first_few(mismatch)}. Save it again into an empty folder."
            )
        return SelectedFiles((*configs, *candidates), variant, index)

    def shard_of_tensor(self, index: str) -> dict[str, str]:
        """Map each tensor's name to its shard, according to the shard index file `index`."""
        listed = self.source.json(self.path(index)).get("weight_map")
        return {key: str(file) for key, file in listed.items()} if isinstance(listed, dict) else {}
