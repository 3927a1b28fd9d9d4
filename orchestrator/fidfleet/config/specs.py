"""What a user can ask for: a spec for each set, for what to measure, and for where to run.

Options are declared here, and nowhere else. A new field that is annotated with `Option` appears on
the command line, in Python, in watches and, if it describes the samples, in board manifests.

`FileSpec` serves both sets, so its field `x` gives `--x` and `--reference-x`; `option_sets.py` has
the few irregular names. `-n`, `--seed`, `--prepare` and `--value-range` apply to files and to
generators alike, so each is a field of two specs.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le, MinLen

from fidfleet.config import validation as v
from fidfleet.config.options import Option
from fidfleet_storage.records.job import ListedState
from fidfleet_workers.sources.limits import MAX_IMAGES

ImageCount = Annotated[int, Ge(2), Le(MAX_IMAGES)]
Prepare = Annotated[str | None, Option("PRESET", "Crop and resize first: adm:SIZE or course.")]
ValueRange = Annotated[v.Range | None, Option("LOW,HIGH", "The range of float or 16-bit pixels.")]


@dataclass(frozen=True, kw_only=True)
class FileSpec:
    """A set of images that already exist. In Python, `source` may be an array or a tensor."""

    source: Annotated[Any, Option("IMAGES", "A folder, archive, array file, pattern or S3 URL.")]
    count: Annotated[ImageCount | None, Option("N", "Use a random subsample of this size.")] = None
    seed: Annotated[v.Seed, Option("N", "The seed of that subsample.")] = 0
    prepare: Prepare = None
    value_range: ValueRange = None
    column: Annotated[
        str | None, Option("NAME", "Which array, column or file ending holds the images.")
    ] = None
    layout: Annotated[
        Literal["NHWC", "NCHW", "NHW"] | None,
        Option("AXES", "NHWC, NCHW or NHW, for an array whose shape is ambiguous."),
    ] = None
    exclude: Annotated[v.Patterns, Option("PATTERN", "Leave out these files.", repeat=True)] = ()
    mixed_sizes: Annotated[
        bool, Option("", "Accept a few images that are far larger than the rest.")
    ] = False


@dataclass(frozen=True, kw_only=True)
class SamplingSpec:
    """Which samples to ask a model for. A board fixes this for all its entries."""

    n: Annotated[ImageCount, Option("N", "How many samples to generate, or to take from files.")]
    seed: Annotated[v.Seed, Option("N", "The seed of the noise and labels, or the subsample.")] = 0
    prepare: Prepare = None
    classes: Annotated[v.Count | None, Option("N", "Give a generator labels below N.")] = None
    labels: Annotated[
        Literal["balanced", "random"] | None,
        Option("HOW", "How labels are assigned: balanced (the default) or random."),
    ] = None
    prompts: Annotated[
        v.Location | None, Option("FILE", "Captions, as text lines, JSON(L), CSV, TSV or Parquet.")
    ] = None
    prompts_column: Annotated[str | None, Option("NAME", "The column of the captions.")] = None

    def __post_init__(self) -> None:
        if self.labels and not self.classes:
            raise ValueError("--labels needs --classes")
        if self.prompts_column and not self.prompts:
            raise ValueError("--prompts-column needs --prompts")


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A generator, and what it is loaded with."""

    generator: Annotated[str, Option("NAME", "dcgan, diffusers, or your own MODULE:FUNCTION.")]
    checkpoint: Annotated[
        v.Location | None,
        Option("PATH", "A file, folder or S3 URL; for diffusers, a hub name too."),
    ] = None
    options: Annotated[
        v.Keywords, Option("KEY=VALUE", "Keyword arguments for the generator.", repeat=True)
    ] = field(default_factory=dict)
    assets: Annotated[
        v.Locations, Option("KEY=PATH", "Further files for the generator.", repeat=True)
    ] = field(default_factory=dict)
    code: Annotated[v.Location | None, Option("DIR", "Ship this source code to workers.")] = None
    value_range: ValueRange = None


@dataclass(frozen=True)
class GeneratorSpec:
    """A set of images that workers will generate."""

    model: ModelSpec
    sampling: SamplingSpec


@dataclass(frozen=True, kw_only=True)
class MeasureSpec:
    """What to measure. These are settings: the environment and fidfleet.toml can give them too.

    Attributes:
        protocol_from: Who chose `protocol`. A statistics file that does not say which protocol made
            it needs the request itself to say so.
    """

    protocol: Annotated[
        v.Names,
        Option(
            "NAMES",
            "How images become features: tensorflow, pytorch-fid, clean-fid, torchmetrics, "
            "torchvision or dinov2.",
            repeat=True,
        ),
    ] = ("tensorflow",)
    weights: Annotated[
        v.Location | None, Option("FILE", "The network's weights, in place of a download.")
    ] = None
    precision: Annotated[
        Literal["auto", "float32", "float16"],
        Option(
            "TYPE",
            "auto uses a GPU's tensor cores, float32 is exact, and float16 counts as another "
            "protocol.",
        ),
    ] = "auto"
    metrics: Annotated[
        v.Names,
        Option("NAMES", "Such as kid,precision. `fidfleet metrics` lists all.", repeat=True),
    ] = ("fid",)
    protocol_from: Literal["request", "settings", "default"] = "default"


@dataclass(frozen=True, kw_only=True)
class ForecastSpec:
    """What to predict. It is not a setting, since it must suit each request's sample count."""

    forecast: Annotated[
        ImageCount | None, Option("N", "Predict the FID that N samples would give.")
    ] = None


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    """Where and how to run. The environment and fidfleet.toml can give these settings too.

    The fields without an `Option` can be set only in those two places.
    """

    store: Annotated[
        Annotated[v.Location, MinLen(1)] | None,
        Option("URL", "A folder or s3://BUCKET/PREFIX. Default: your data folder."),
    ] = None
    broker: Annotated[str | None, Option("URL", "A fleet's Redis, as redis://HOST:6379/0.")] = (
        field(default=None, repr=False)
    )
    device: Annotated[
        Annotated[str, v.Convert(str)] | None,  # also accepts a torch.device
        Option("DEVICE", "Such as cpu or cuda:1. Default: CUDA, if there is a GPU."),
    ] = None
    shard_size: Annotated[
        Annotated[v.Count, Le(100_000)] | None,
        Option("N", "Images in a shard. Default: 1000, or 250 for diffusers."),
    ] = None
    batch_size: Annotated[
        v.Count | None, Option("N", "Images in a batch. Default: by device and generator.")
    ] = None
    queue: Annotated[str, Option("NAME", "Only workers on this queue run the job.")] = "default"
    priority: Annotated[int, Option("N", "Jobs with a higher number go first.")] = 0
    time_limit: Annotated[float, Gt(0), Option("SECONDS", "For one shard on a worker.")] = 3 * 3600
    cache: Path | None = None
    cache_gb: Annotated[float, Ge(0)] = 50
    weights_mirror: str | None = None
    cuda_graphs: bool = False
    webhook: str | None = field(default=None, repr=False)
    lease_seconds: Annotated[float, Ge(3)] = 15


@dataclass(frozen=True, kw_only=True)
class OutputSpec:
    """What a job is called, and what it keeps, reuses and shows, apart from its result."""

    name: Annotated[
        v.JobName | None, Option("NAME", "Call the job this. Many jobs may share a name.")
    ] = None
    tags: Annotated[
        v.Tags, Option("KEY=VALUE", "Facts to find the job by, such as its step.", repeat=True)
    ] = field(default_factory=dict)
    save_samples: Annotated[
        v.Location | None,
        Option("PATH", "Keep generated samples, as FILE.npz or a folder of PNGs."),
    ] = None
    thumbnails: Annotated[bool, Option("", "Store 32×32 copies, which the report shows.")] = True
    recompute: Annotated[bool, Option("", "Compute the samples again, even if stored.")] = False
    progress: Annotated[bool, Option("", "Show progress on standard error.", cli=False)] = True


@dataclass(frozen=True)
class ScoreSpec:
    """One whole request for a score."""

    samples: FileSpec | GeneratorSpec
    reference: FileSpec
    measure: MeasureSpec
    run: RunSpec
    outputs: OutputSpec
    forecast: int | None = None


@dataclass(frozen=True, kw_only=True)
class ListSpec:
    """Which of a store's jobs to list."""

    name: Annotated[
        v.JobName | None, Option("PATTERN", "Only jobs with this name. * and ? are wildcards.")
    ] = None
    tags: Annotated[v.Tags, Option("KEY=VALUE", "Only jobs with these tags.", repeat=True)] = field(
        default_factory=dict
    )
    since: Annotated[
        v.Moment | None, Option("DATE", "Such as 2026-03-14, 2026-03-14T09:30, today or 7d.")
    ] = None
    state: Annotated[
        ListedState | None, Option("STATE", "Such as done, running, failed or superseded.")
    ] = None
    limit: Annotated[
        v.Count | None, Option("N", "Only the newest N. Default: 50, and with --out all.")
    ] = None
