"""Classifies each file of a folder as a component's, a LoRA's, harmless, or unknown weights."""

import posixpath
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from fidfleet_storage.errors import BadInput
from fidfleet_workers.generators.diffusion import file_kinds as kinds
from fidfleet_workers.generators.diffusion.folders import INDEX, Source, first_few
from fidfleet_workers.generators.diffusion.parts import CONFIGS, Part
from fidfleet_workers.sources.names import is_hidden

# Why a file is left out. These words end up in the notes of a result.
TRAINING_STATE = "training state"
OTHER_FORMAT = "weights in another format or variant"
EXTRA = "single-file copies and other published extras"
NOT_WEIGHTS = "not weights"

_SMALL_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".spm", ".bpe")


@dataclass(frozen=True)
class Lora:
    """The files of one LoRA.

    Attributes:
        source: The checkpoint or asset that holds it.
        file: The name of its weights file; "" if the source is that file itself.
        config: The name of peft's adapter_config.json, if it has one.
    """

    source: Source
    file: str
    config: str | None = None

    @property
    def subfolder(self) -> str:
        """The subfolder that holds its weights, or "" at the top of the source."""
        return posixpath.dirname(self.file)

    @property
    def files(self) -> list[str]:
        """The names of its weights file and, if it has one, its configuration."""
        return [self.file, self.config] if self.config else [self.file]


@dataclass
class Layout:
    """The files of one checkpoint or asset, grouped by purpose.

    Attributes:
        source: The checkpoint or asset.
        index: Its parsed model_index.json, which only a whole pipeline has.
        parts: The saved components that it holds.
        loras: The LoRAs that it holds.
        left_out: For each file that will not be loaded, the reason.
        presumed_copies: Files left out because they appear to be single-file copies of the
            pipeline. The loader confirms this from their headers.
    """

    source: Source
    index: dict[str, Any] | None = None
    parts: list[Part] = field(default_factory=list)
    loras: list[Lora] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    presumed_copies: list[str] = field(default_factory=list)

    def leave_out(self, parts: list[Part], reason: str) -> None:
        """Record that none of these parts' files will be loaded, and why."""
        self.left_out |= {part.path(file): reason for part in parts for file in part.files}


def classify_files(source: Source) -> Layout:
    """Group the files of a checkpoint or asset into parts, LoRAs and files to leave out.

    Raises BadInput for weights that are neither usable nor known to be harmless.
    """
    names = sorted(name for name in source.folder.names if not is_hidden(name))
    if names == [""]:
        return Layout(source, loras=[Lora(source, "")])
    layout = Layout(source, source.json(INDEX) if INDEX in names else None)
    for name in names:
        if kinds.is_training_state(name):
            layout.left_out[name] = TRAINING_STATE
        elif kinds.OTHER_FRAMEWORK.fullmatch(name):
            layout.left_out[name] = OTHER_FORMAT
        elif layout.index is not None and kinds.PUBLISHED_EXTRA.fullmatch(name):
            layout.left_out[name] = EXTRA
    rest = [name for name in names if name not in layout.left_out and name != INDEX]
    _find_loras(layout, rest)
    taken = {file for lora in layout.loras for file in lora.files} | layout.left_out.keys()
    _find_parts(layout, [name for name in rest if name not in taken])
    taken |= {part.path(file) for part in layout.parts for file in part.files}
    _classify_remaining(layout, [name for name in rest if name not in taken])
    return layout


def _find_loras(layout: Layout, names: list[str]) -> None:
    for name in filter(kinds.LORA.fullmatch, names):
        stem = name.rpartition(".")[0]
        if name.endswith(".bin") and f"{stem}.safetensors" in names:
            layout.left_out[name] = OTHER_FORMAT
            continue
        if (converted := f"{stem}_kohya.safetensors") in names:
            layout.left_out[converted] = OTHER_FORMAT
        config = posixpath.join(posixpath.dirname(name), "adapter_config.json")
        by_peft = stem.endswith("adapter_model") and config in names
        layout.loras.append(Lora(layout.source, name, config if by_peft else None))


def _find_parts(layout: Layout, names: list[str]) -> None:
    subfolders = defaultdict(list)
    for name in names:
        subfolder, _, file = name.partition("/") if "/" in name else ("", "", name)
        subfolders[subfolder].append(file)
    for subfolder, files in subfolders.items():
        named = subfolder in (layout.index or {})
        weights = list(filter(kinds.MODEL_WEIGHTS.fullmatch, files))
        configs = [file for file in files if file in (CONFIGS["model"], "generation_config.json")]
        vocabulary = list(filter(kinds.TOKENIZER.fullmatch, files))
        found = []
        if weights and (subfolder or CONFIGS["model"] in files):
            found.append(Part(layout.source, subfolder, "model", (*configs, *weights)))
        if CONFIGS["scheduler"] in files:
            found.append(Part(layout.source, subfolder, "scheduler", (CONFIGS["scheduler"],)))
        if vocabulary or (named and not configs):
            small = [file for file in files if file.endswith(_SMALL_FILES)]
            own = small if subfolder else vocabulary
            found += [Part(layout.source, subfolder, "tokenizer", tuple(own))] if own else []
        if subfolder and not found and configs and not any(map(kinds.WEIGHTS.fullmatch, files)):
            found.append(Part(layout.source, subfolder, "model", tuple(configs)))
        # A subfolder is one component. The top of a folder may hold one of each kind.
        layout.parts += found[:1] if subfolder else found


def _classify_remaining(layout: Layout, names: list[str]) -> None:
    """Handle files of no part or recognised LoRA: leave out harmless ones, and refuse others.

    A single weights file with no pipeline, part or LoRA beside it is assumed to be a LoRA.
    """
    source, whole = layout.source, layout.index is not None
    weights = list(filter(kinds.WEIGHTS.fullmatch, names))
    layout.left_out |= {name: NOT_WEIGHTS for name in names if name not in weights}
    if embeddings := list(filter(kinds.EMBEDDING.fullmatch, weights)):
        raise BadInput(
            f"{source.label(first_few(embeddings))} is a textual-inversion embedding, which is not "
            "applied here. Add it with load_textual_inversion, save the pipeline with "
            "save_pretrained, and give that folder without the embedding's file."
        )
    if len(weights) == 1 and not (whole or layout.parts or layout.loras):
        layout.loras.append(Lora(source, weights.pop()))  # a LoRA with a non-standard file name
    # Only a published pipeline, which has a model card, is expected to hold a copy of itself.
    if whole and not source.on_hub and "README.md" in names:
        single_files = filter(kinds.SINGLE_FILE.fullmatch, weights)
        layout.presumed_copies = [name for name in single_files if "lora" not in name.lower()]
    extras = weights if whole and source.on_hub else layout.presumed_copies
    layout.left_out |= dict.fromkeys(extras, EXTRA)
    if unknown := [name for name in weights if name not in extras]:
        raise unknown_weights_error(source, unknown)


def unknown_weights_error(source: Source, names: list[str]) -> BadInput:
    """Build the error for weights files that no component would load."""
    return BadInput(
        f"{source.label()} holds weights that no component would load: {first_few(names)}. Move "
        "them out of the folder. Give a LoRA with --asset lora=FILE, and save any other part "
        "with save_pretrained."
    )
