"""Reads the components that a model_index.json declares, and matches saved parts to them."""

from collections.abc import Mapping
from typing import Any

from fidfleet_storage.errors import BadInput
from fidfleet_workers.generators.diffusion.folders import INDEX
from fidfleet_workers.generators.diffusion.layout import Layout
from fidfleet_workers.generators.diffusion.parts import Part

DISABLED = ("safety_checker", "watermarker", "feature_extractor", "image_encoder")
"""Components that are never loaded.

The first two would alter the samples. The others process input images, and there are none.
"""

Declared = Mapping[str, tuple[str, str]]
"""The library and class name of each component of a pipeline, by the component's name."""
DENOISERS = ("unet", "transformer")
_OLD_TRANSFORMER = "Transformer2DModel"  # DiT and PixArt were first published under this name


def declared_components(index: Mapping[str, Any]) -> Declared:
    """Map each component that a model_index.json declares to its library and class name.

    Components in `DISABLED` are left out.
    """
    return {
        name: (entry[0], entry[1])
        for name, entry in index.items()
        if isinstance(entry, list)
        and [type(item) for item in entry] == [str, str]
        and not name.startswith("_")
        and name not in DISABLED
    }


def match_component(part: Part, declared: Declared, base: Layout | None) -> str | None:
    """Name the component that a part provides, or return None if it matches none.

    A part in a subfolder is matched by the subfolder's name, and one at the top of its folder by
    the class that saved it.

    Args:
        part: The part to match.
        declared: The pipeline's components, from `declared_components`.
        base: The base pipeline, whose hidden sizes distinguish components of the same class.
    """
    if part.subfolder:
        name = part.subfolder if part.subfolder in declared else part.subfolder.removesuffix("_ema")
        return name if name in declared else None
    if part.kind == "scheduler":
        return "scheduler" if "scheduler" in declared else None
    if part.kind == "model" and part.class_name is None and "sample_size" in part.config:
        return "unet" if "unet" in declared else None
    fitting = [name for name, (_, wanted) in declared.items() if _fits(part.class_name, wanted)]
    if len(fitting) > 1 and part.kind == "model" and base:
        width = part.config.get("hidden_size")
        others = [other for other in base.parts if other.subfolder in fitting]
        alike = [other.subfolder for other in others if other.config.get("hidden_size") == width]
        fitting = alike or fitting
    if len(fitting) > 1:
        raise BadInput(
            f"The {part.class_name} in {part.label} could be {' or '.join(fitting)}. Move it into "
            "a subfolder with the name that you mean, and give the folder above it."
        )
    return fitting[0] if fitting else None


def check_fits(part: Part, component: str, wanted: str, replaced: Part) -> None:
    """Raise BadInput if a model's architecture differs from that of the one it replaces.

    Args:
        part: The checkpoint's part.
        component: The name of the component that it provides, such as "vae".
        wanted: The class that the base declares for that component.
        replaced: The base's own part for that component.
    """
    if part.kind != "model":
        return
    advice = "Give the pipeline that it was trained from as --asset base."
    if part.class_name and "_class_name" in part.config and not _fits(part.class_name, wanted):
        raise BadInput(
            f"{part.label} is a {part.class_name}, but the {component} in the base's {INDEX} is a "
            f"{wanted}. {advice}"
        )
    if is_autoencoder(wanted):
        own, other = (each.config.get("latent_channels", 4) for each in (part, replaced))
        if own != other:
            raise BadInput(
                f"{part.label} has {own} latent channels, and the base {other}. {advice}"
            )


def is_autoencoder(class_name: str) -> bool:
    """Check whether a diffusers class is an autoencoder, judging by its name."""
    return "Autoencoder" in class_name or class_name == "ConsistencyDecoderVAE"


def _fits(saved_as: str | None, wanted: str) -> bool:
    """Check whether a part saved by the class `saved_as` can serve as a `wanted`."""
    if saved_as is None:
        return False
    if _OLD_TRANSFORMER in (saved_as, wanted):
        return saved_as.endswith(_OLD_TRANSFORMER) and wanted.endswith(_OLD_TRANSFORMER)
    same = saved_as.removesuffix("Fast") == wanted.removesuffix("Fast")
    return same or (is_autoencoder(saved_as) and is_autoencoder(wanted))
