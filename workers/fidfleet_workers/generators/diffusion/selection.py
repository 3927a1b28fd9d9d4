"""Selects the parts and LoRAs to load, and records why the other parts are left out."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from fidfleet_storage.errors import BadInput
from fidfleet_workers.generators.diffusion.folders import first_few
from fidfleet_workers.generators.diffusion.layout import EXTRA, NOT_WEIGHTS, Layout, Lora
from fidfleet_workers.generators.diffusion.model_index import DISABLED, Declared, match_component
from fidfleet_workers.generators.diffusion.parts import Part


def candidates(layout: Layout, declared: Declared, base: Layout | None) -> dict[str, list[Part]]:
    """Group a folder's parts by the component that they provide.

    Raw and EMA weights are candidates for the same component. A part that matches none is recorded
    in `layout` as left out if it is harmless, and refused otherwise. `declared` and `base` are as
    in `match_component`.
    """
    found: dict[str, list[Part]] = defaultdict(list)
    whole = layout.index is not None
    for part in sorted(layout.parts, key=lambda part: not part.subfolder):
        if part.subfolder in DISABLED:
            layout.leave_out([part], "switched off")
            continue
        # A part at the top of a pipeline's folder is used only if a subfolder is missing.
        spare = whole and not part.subfolder and found.keys() >= declared.keys()
        component = None if spare else match_component(part, declared, base)
        if component and (part.subfolder or component not in found):
            found[component].append(part)
        elif not part.has_weights and (whole or part.kind == "model"):
            layout.leave_out([part], NOT_WEIGHTS)
        elif whole and layout.source.on_hub:
            layout.leave_out([part], EXTRA)
        else:
            what = part.label if part.subfolder else f"The {part.kind} at the top of {part.label}"
            raise BadInput(
                f"{what} has no place in this pipeline, whose parts are {', '.join(declared)}. "
                "Move it out of the folder, or give the pipeline it belongs to as --asset base."
            )
    return dict(found)


def pick_by_key(layout: Layout, parts: list[Part], keys: Collection[str]) -> Part:
    """Pick one of a component's candidates, and record the others in `layout` as left out.

    If there are several, such as raw and EMA weights, exactly one must be in a subfolder that is
    among `keys`, the names given in `--option key`.
    """
    chosen = [part for part in parts if len(parts) == 1 or part.subfolder in keys]
    if len(chosen) != 1:
        names = " and ".join(sorted(part.subfolder for part in parts))
        raise BadInput(
            f"{layout.source.label()} holds {names}. Choose one with --option key=NAME, and "
            "separate the choices for several components with commas."
        )
    layout.leave_out([part for part in parts if part not in chosen], "not chosen by --option key")
    return chosen[0]


def checked_loras(layout: Layout, chosen: Mapping[str, Part], declared: Declared) -> list[Lora]:
    """Return a folder's LoRAs, or raise BadInput if it is unclear which to apply.

    A folder may hold one LoRA, or one for each `declared` component. Two for the same
    component are alternatives, and are not summed. A LoRA beside weights that are not among
    `chosen`, the parts to load, is refused too.
    """
    subfolders = [lora.subfolder for lora in layout.loras]
    targets = {each.removesuffix("_lora") for each in subfolders} & set(declared)
    if len(subfolders) > max(len(targets), 1):
        raise BadInput(
            f"{layout.source.label()} holds several LoRAs "
            f"({first_few([lora.file for lora in layout.loras])}). Give only the one to score."
        )
    for part in layout.parts:
        unused = part.has_weights and part not in chosen.values()
        if unused and part.subfolder and part.subfolder in subfolders:
            raise BadInput(
                f"{part.label} holds a LoRA beside weights that this request does not use. "
                "Move the LoRA out, and give it with --asset lora if it is to be applied."
            )
    return layout.loras
