"""Settings come from options, then FIDFLEET_* variables, then ./fidfleet.toml."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from pydantic import BaseModel, ConfigDict, Field

from fidfleet.config.validation import Count, Location, Names, as_option, read_toml, validating
from fidfleet_storage.errors import unknown

FILE = Path("fidfleet.toml")


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    store: Location = Field(
        default_factory=lambda: str(platformdirs.user_data_path("fidfleet") / "store")
    )
    broker: str | None = Field(default=None, repr=False)
    protocol: Names = ("tensorflow",)
    weights: Location | None = None
    precision: Literal["float32", "float16"] = "float32"
    metrics: Names = ("fid",)
    device: str | None = None
    shard_size: Annotated[int, Field(gt=0, le=100_000)] | None = None
    batch_size: Count | None = None
    queue: str = "default"
    priority: int = 0
    time_limit: Annotated[float, Field(gt=0)] = 3 * 3600
    cache: Path = Field(default_factory=lambda: platformdirs.user_cache_path("fidfleet"))
    cache_gb: Annotated[float, Field(ge=0)] = 50
    weights_mirror: str | None = None
    cuda_graphs: bool = False
    webhook: str | None = Field(default=None, repr=False)
    lease_seconds: Annotated[float, Field(ge=3)] = 15


def load_settings(options: Mapping[str, object]) -> Settings:
    """`options` may hold other things too; None in it means that an option was not given."""
    found: dict[str, tuple[str, object]] = {}  # setting → where it came from, and its value
    for name, value in read_settings_file().items():
        if name == "watch":  # read by `nightly`
            continue
        if name not in Settings.model_fields:
            raise unknown(f"setting in {FILE}", name, [*Settings.model_fields, "watch"])
        found[name] = f"{name} in {FILE}", value
    for name in Settings.model_fields:
        if text := os.environ.get(variable := f"FIDFLEET_{name.upper()}"):
            found[name] = variable, text
        if options.get(name) is not None:
            found[name] = as_option(name), options[name]
    with validating(lambda name: found[name][0]):
        return Settings.model_validate({name: value for name, (_, value) in found.items()})


def read_settings_file() -> dict[str, Any]:
    return read_toml(FILE) if FILE.exists() else {}
