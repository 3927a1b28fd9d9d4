"""Everything that a user can ask of one score."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, field
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, JsonValue, model_validator
from pydantic.dataclasses import dataclass

from fidfleet.config.validation import (
    Count,
    Location,
    Names,
    Patterns,
    Range,
    Seed,
    as_option,
    validating,
)
from fidfleet_storage.formats.documents import from_json
from fidfleet_workers.sources.limits import MAX_IMAGES

Layout = Literal["NHWC", "NCHW", "NHW"]
ImageCount = Annotated[int, Field(ge=2, le=MAX_IMAGES)]

_GENERATOR_ONLY = ("checkpoint", "options", "assets", "code", "classes", "labels", "prompts")


@dataclass(frozen=True, repr=False, config=ConfigDict(extra="forbid"))
class Request:
    """The options of `fidfleet score`. An image set is a path, a URL, an array or a tensor."""

    samples: Any = None
    _: KW_ONLY
    reference: Any = None
    n: ImageCount | None = None
    seed: Seed = 0

    generator: str | None = None
    checkpoint: Location | None = None
    options: dict[str, JsonValue] = field(default_factory=dict)
    assets: dict[str, Location] = field(default_factory=dict)
    code: Location | None = None
    classes: Count | None = None
    labels: Literal["balanced", "random"] | None = None
    prompts: Location | None = None
    prompts_column: str | None = None
    save_samples: Location | None = None

    prepare: str | None = None
    value_range: Range | None = None
    column: str | None = None
    layout: Layout | None = None
    exclude: Patterns = ()
    reference_count: ImageCount | None = None
    reference_seed: Seed = 0
    reference_prepare: str | None = None
    reference_value_range: Range | None = None
    reference_column: str | None = None
    reference_layout: Layout | None = None
    reference_exclude: Patterns = ()
    mixed_sizes: bool = False
    thumbnails: bool = True
    recompute: bool = False

    # None leaves these to the environment, fidfleet.toml and the defaults.
    protocol: Names | None = None
    weights: Location | None = None
    precision: str | None = None
    metrics: Names | None = None
    shard_size: int | None = None
    batch_size: int | None = None
    device: Annotated[str, BeforeValidator(str)] | None = None  # a torch.device will do
    store: Location | None = None
    broker: str | None = None
    queue: str | None = None
    priority: int | None = None
    time_limit: float | None = None

    progress: bool = True

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.reference is None:
            raise ValueError("give the real images with --reference")
        if (self.samples is None) == (self.generator is None):
            raise ValueError("give either the samples or --generator, and not both")
        if self.generator and self.n is None:
            raise ValueError("say how many samples to generate, as in -n 50000")
        if self.labels and not self.classes:
            raise ValueError("--labels needs --classes")
        if self.prompts_column and not self.prompts:
            raise ValueError("--prompts-column needs --prompts")
        for name in ("column", "layout", "exclude") if self.generator else ():
            if getattr(self, name):
                raise ValueError(
                    f"--{name} is for a set of files; the reference takes --reference-{name}"
                )
        for name in (*_GENERATOR_ONLY, "save_samples") if self.generator is None else ():
            if getattr(self, name):
                option = {"options": "option", "assets": "asset"}.get(name, name)
                raise ValueError(f"{as_option(option)} needs --generator")
        return self


def parse_request(options: Mapping[str, object]) -> Request:
    """From a command's options, with errors that name them."""
    with validating(as_option):
        return from_json(Request, options)
