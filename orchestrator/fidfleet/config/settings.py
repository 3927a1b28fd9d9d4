"""Loads settings. Options override FIDFLEET_* variables, which override ./fidfleet.toml."""

import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from pydantic_settings import BaseSettings, InitSettingsSource, SettingsConfigDict

from fidfleet.config.specs import MeasureSpec, RunSpec
from fidfleet.config.text_files import read_toml
from fidfleet.config.validation import NameOf, validating
from fidfleet_storage.errors import unknown

T = TypeVar("T", MeasureSpec, RunSpec)

FILE = Path("fidfleet.toml")
SETTINGS = {each.name for each in (*fields(MeasureSpec), *fields(RunSpec))} - {"protocol_from"}


class _Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="FIDFLEET_", env_ignore_empty=True, enable_decoding=False, allow_inf_nan=False
    )

    @classmethod
    def settings_customise_sources(  # type: ignore[override]
        cls, settings_cls: Any, init_settings: Any, env_settings: Any, **_: Any
    ) -> Any:
        """Tell pydantic-settings which sources to read, from the highest priority down."""
        in_file = {name: value for name, value in read_settings_file().items() if name != "watch"}
        for name in in_file.keys() - SETTINGS:
            raise unknown(f"setting in {FILE}", name, [*SETTINGS, "watch"])
        own = {name: value for name, value in in_file.items() if name in cls.model_fields}
        return init_settings, env_settings, InitSettingsSource(settings_cls, own)


class _MeasureSettings(_Settings, MeasureSpec): ...  # type: ignore[misc]


class _RunSettings(_Settings, RunSpec): ...  # type: ignore[misc]


def load_settings(spec: type[T], given: Mapping[str, Any], name_of: NameOf) -> T:
    """Build a spec from the options that were `given`, filling in the rest from the settings.

    `name_of` says how an error message refers to an option.
    """

    def source_of(name: str) -> str:
        if name in given:
            return name_of(name)
        variable = f"FIDFLEET_{name.upper()}"
        return variable if os.environ.get(variable) else f"{name} in {FILE}"

    with validating(source_of):
        settings = (_RunSettings if spec is RunSpec else _MeasureSettings)(**given)
    values = dict(settings)
    if "protocol" in settings.model_fields_set:
        values["protocol_from"] = "request" if "protocol" in given else "settings"
    return spec(**values)


def read_settings_file() -> dict[str, Any]:
    """Read ./fidfleet.toml, or return an empty dict if there is none."""
    return read_toml(FILE) if FILE.exists() else {}
