"""The types and ranges of `--option` for the diffusers generator."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from fidfleet_storage.errors import BadInput, unknown
from fidfleet_workers.generators.diffusion.schedules import ALIASES

DTYPES = ("float32", "float16", "bfloat16")


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < math.inf


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 1 and value % 1 == 0


def _is_name(value: object) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"[\w.,-]+", value))


_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "steps": (_is_count, "a whole number, from 1 up"),
    "height": (_is_count, "a whole number of pixels"),
    "width": (_is_count, "a whole number of pixels"),
    "guidance": (lambda value: _is_number(value) and value >= 0, "a number from 0 up, such as 7.5"),
    "lora_scale": (_is_number, "a number, such as 0.8"),
    "clean_caption": (lambda value: isinstance(value, bool), "true or false"),
    "scheduler": (_is_name, "a name, such as ddim"),
    "dtype": (_is_name, "a name, such as float16"),
    "variant": (_is_name, "a name, such as fp16"),
    "key": (_is_name, "the name of a subfolder, such as unet_ema"),
}


def check_options(options: Mapping[str, Any]) -> None:
    """Raise BadInput for an option that is invalid for any checkpoint. None means the default."""
    for name, value in options.items():
        if name not in _RULES:
            raise unknown("option of diffusers", name, _RULES)
        is_valid, wanted = _RULES[name]
        if value is not None and not is_valid(value):
            raise BadInput(f"--option {name}={value} must be {wanted}.")
    if (options.get("dtype") or "float32") not in DTYPES:
        raise unknown("dtype", options["dtype"], DTYPES)
    scheduler = options.get("scheduler")
    if scheduler and scheduler not in ALIASES and not scheduler.endswith("Scheduler"):
        raise unknown("scheduler (or class name in diffusers)", scheduler, ALIASES)
    # Some pipelines ignore a height without a width, or a width without a height.
    if (options.get("height") is None) != (options.get("width") is None):
        raise BadInput("Give both --option height and --option width, or neither.")
