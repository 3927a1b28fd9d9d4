"""The components that a model_index.json names, and which of them a part can be."""

from collections.abc import Mapping
from typing import Any

from fidfleet_storage.errors import BadInput
from fidfleet_workers.generators.diffusion.folders import INDEX
from fidfleet_workers.generators.diffusion.layout import Layout
from fidfleet_workers.generators.diffusion.parts import Part

DISABLED = ("safety_checker", "watermarker", "feature_extractor", "image_encoder")
"""The first two would alter samples. The others only see input images, and there are none."""

DENOISERS = ("unet", "transformer")
_OLD_TRANSFORMER = "Transformer2DModel"  # DiT and PixArt were first published under this name


def declared_components(index: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    """The library and class of each component that is loaded."""
    return {
        name: (entry[0], entry[1])
        for name, entry in index.items()
        if isinstance(entry, list)
        and [type(item) for item in entry] == [str, str]
        and not name.startswith("_")
        and name not in DISABLED
    }


def match_component(
    part: Part, declared: Mapping[str, tuple[str, str]], base: Layout | None
) -> str | None:
    """A subfolder goes by its name, and a component's own folder by the class that saved it."""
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


def check_fits(part: Part, component: str, wanted: str, replaced: Part | None) -> None:
    """Refuse a model that is of another architecture than the one it replaces."""
    if part.kind != "model":
        return
    advice = "Give the pipeline that it was trained from as --asset base."
    if part.class_name and "_class_name" in part.config and not _fits(part.class_name, wanted):
        raise BadInput(
            f"{part.label} is a {part.class_name}, but the {component} in the base's {INDEX} is a "
            f"{wanted}. {advice}"
        )
    if replaced and is_autoencoder(wanted):
        own, other = (each.config.get("latent_channels", 4) for each in (part, replaced))
        if own != other:
            raise BadInput(
                f"{part.label} has {own} latent channels, and the base {other}. {advice}"
            )


def is_autoencoder(class_name: str) -> bool:
    return "Autoencoder" in class_name or class_name == "ConsistencyDecoderVAE"


def _fits(saved_as: str | None, wanted: str) -> bool:
    if saved_as is None:
        return False
    if _OLD_TRANSFORMER in (saved_as, wanted):
        return saved_as.endswith(_OLD_TRANSFORMER) and wanted.endswith(_OLD_TRANSFORMER)
    same = saved_as.removesuffix("Fast") == wanted.removesuffix("Fast")
    return same or (is_autoencoder(saved_as) and is_autoencoder(wanted))
