"""Which schedulers suit which models.

A model is trained for one family of schedulers. Diffusers builds any scheduler from any other's
configuration without complaint, and one of another family turns the model's output into noise.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fidfleet_storage.errors import BadInput

Config = Mapping[str, Any]
"""The contents of a scheduler_config.json."""


def _classes(names: str) -> frozenset[str]:
    return frozenset(f"{name}Scheduler" for name in names.split())


ALIASES = {
    "ddpm": "DDPMScheduler",
    "ddim": "DDIMScheduler",
    "pndm": "PNDMScheduler",
    "euler": "EulerDiscreteScheduler",
    "euler-ancestral": "EulerAncestralDiscreteScheduler",
    "heun": "HeunDiscreteScheduler",
    "dpm": "DPMSolverMultistepScheduler",
    "unipc": "UniPCMultistepScheduler",
}
NOISE, FLOW, EDM, CONSISTENCY = "noise-predicting", "flow-matching", "EDM", "consistency"

# These serve noise-predicting and flow-matching models alike, according to their configuration.
_FLOW_SOLVERS = _classes("DPMSolverMultistep DPMSolverSinglestep UniPCMultistep")
# DEIS and SA-Solver also accept flow settings, but then stop before all the noise is removed.
_SOLVERS = _FLOW_SOLVERS | _classes("DEISMultistep SASolver")
# These start from noise of a large variance, which the pipeline must scale for the model.
_NEED_SCALING = _classes(
    "EulerDiscrete EulerAncestralDiscrete HeunDiscrete LMSDiscrete KDPM2Discrete "
    "KDPM2AncestralDiscrete DPMSolverSDE"
)
_ANCESTRAL_AND_DDIM = _classes("DDPM DDIM DDPMParallel DDIMParallel LCM TCD")
_ZERO_SNR = _ANCESTRAL_AND_DDIM | _classes(
    "EulerDiscrete EulerAncestralDiscrete DPMSolverMultistep UniPCMultistep"
)
_FAMILIES = {
    NOISE: _SOLVERS | _NEED_SCALING | _ANCESTRAL_AND_DDIM | _classes("PNDM"),
    FLOW: _classes("FlowMatchEulerDiscrete FlowMatchHeunDiscrete FlowMatchLCM"),
    EDM: _classes("EDMEuler EDMDPMSolverMultistep"),
    CONSISTENCY: _classes("CMStochasticIterative"),
    "CogView": _classes("CogVideoXDDIM CogVideoXDPM"),
}
_FAMILY_EQUIVALENTS = {
    (FLOW, "EulerDiscreteScheduler"): "FlowMatchEulerDiscreteScheduler",
    (FLOW, "HeunDiscreteScheduler"): "FlowMatchHeunDiscreteScheduler",
    (FLOW, "LCMScheduler"): "FlowMatchLCMScheduler",
    (EDM, "EulerDiscreteScheduler"): "EDMEulerScheduler",
    (EDM, "DPMSolverMultistepScheduler"): "EDMDPMSolverMultistepScheduler",
}
_ADVICE = {FLOW: "euler, heun, dpm or unipc", EDM: "euler or dpm", NOISE: "ddim, dpm or unipc"}

_FLOW_PIPELINES = (
    *("StableDiffusion3", "Flux", "AuraFlow", "Lumina", "QwenImage", "Chroma", "HiDream"),
    *("CogView4", "ZImage"),
)
_NO_NOISE_SCALING = ("DiTPipeline", "LDMTextToImagePipeline")
_EULER = "FlowMatchEulerDiscrete FlowMatchLCM"
# The settings that change a flow model's time steps, and the schedulers that support each.
_FLOW_SETTINGS = {
    "use_dynamic_shifting": _classes(_EULER) | _FLOW_SOLVERS,
    "shift_terminal": _classes(f"{_EULER} UniPCMultistep"),
    "invert_sigmas": _classes(_EULER),
    "use_karras_sigmas": _classes(_EULER),
    "use_exponential_sigmas": _classes(_EULER),
    "use_beta_sigmas": _classes(_EULER),
}


@dataclass(frozen=True)
class SchedulerChoice:
    """A scheduler class to build, and the `changes` that override its configuration."""

    class_name: str
    changes: Config = field(default_factory=dict)


def class_of(config: Config) -> str:
    """Return the class name in a scheduler configuration, expanding aliases; DDPM by default."""
    name = str(config.get("_class_name", "ddpm"))
    return ALIASES.get(name, name)


def family(config: Config) -> str:
    """Name the kind of model that a scheduler configuration is for, such as "flow-matching".

    A scheduler that this module does not list forms its own family, named after its class.
    """
    name = class_of(config)
    if name in _SOLVERS:
        predicts_flow = config.get("prediction_type") == "flow_prediction"
        if predicts_flow != bool(config.get("use_flow_sigmas")):
            return "partly flow-matching"
        return FLOW if predicts_flow else NOISE
    return next((each for each, members in _FAMILIES.items() if name in members), name)


def check_same_family(given: Config, trained: Config, label: str) -> None:
    """Raise BadInput unless `given` is of the family that the model was `trained` with.

    `label` names the source of `given` in the message.
    """
    if family(given) != family(trained):
        raise BadInput(
            f"{label} is a schedule for {family(given)} models, but this one is {family(trained)}. "
            "Leave it out, and choose a sampler with --option scheduler=."
        )


def choose(config: Config, wanted: str | None) -> SchedulerChoice:
    """Choose the scheduler class and settings that implement `wanted` for a model.

    `config` is the model's own schedule. `wanted` is an alias or a class name, or None to keep the
    model's scheduler. For example, "euler" gives FlowMatchEulerDiscreteScheduler for a
    flow-matching model. Raises BadInput if the scheduler does not suit the model.
    """
    own, kind = class_of(config), family(config)
    name = ALIASES.get(wanted, wanted) if wanted else own
    name = _FAMILY_EQUIVALENTS.get((kind, name), name)
    if name == own:
        return SchedulerChoice(name)
    advice = f", or choose {_ADVICE[kind]}" if kind in _ADVICE else ""
    if name not in _FAMILIES.get(kind, ()) and not (kind == FLOW and name in _FLOW_SOLVERS):
        raise BadInput(
            f"--option scheduler={wanted} does not suit this {kind} model, whose own scheduler is "
            f"{own}. Leave the option out{advice}."
        )
    needed = _FLOW_SETTINGS if kind == FLOW else {"rescale_betas_zero_snr": _ZERO_SNR}
    for setting, supported_by in needed.items():
        if config.get(setting) and name not in supported_by:
            raise BadInput(
                f"--option scheduler={wanted} cannot follow {setting}, which this model's "
                "schedule sets. Leave the option out, or choose euler."
            )
    return SchedulerChoice(name, _flow_changes(config, name) if kind == FLOW else {})


def _flow_changes(config: Config, name: str) -> Config:
    """Translate the flow shift, which the solvers and the FlowMatch classes name differently."""
    if (class_of(config) in _SOLVERS) == (name in _SOLVERS):
        return {}
    if name in _SOLVERS:
        shift = config.get("shift", 1.0)
        return {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": shift}
    shift = config.get("flow_shift", 1.0)
    return {} if shift == config.get("shift", 1.0) else {"shift": shift}


def check_pipeline(pipeline: str, has_unet: bool, config: Config, choice: SchedulerChoice) -> None:
    """Raise BadInput for a scheduler that suits the model, but that the pipeline would misuse.

    `pipeline` is the pipeline's class name, and `config` is the model's own schedule.
    """
    name = choice.class_name
    if pipeline.startswith(_FLOW_PIPELINES) and family(config) not in (FLOW, class_of(config)):
        raise BadInput(
            f"{pipeline} is for flow-matching models, but its {class_of(config)} is not set up "
            "for them. Save it with the scheduler that the model was trained with."
        )
    if name in _FAMILIES[FLOW] and (has_unet or pipeline.startswith(("DiT", "PixArt"))):
        raise BadInput(
            f"{name} is a flow-matching scheduler, which diffusers cannot run with "
            f"{'a UNet' if has_unet else pipeline}. If the model was trained by flow matching, "
            "sample it in a generator function and pass --generator MODULE:FUNCTION."
        )
    if pipeline in _NO_NOISE_SCALING and name in _NEED_SCALING | _FAMILIES[EDM]:
        raise BadInput(
            f"{pipeline} does not scale its noise as {name} needs, so its samples would be wrong. "
            f"Choose --option scheduler={_ADVICE[NOISE]}."
        )
