"""Options that several commands share."""

from typing import Annotated, Any

from typer import Argument, Option

from fidfleet_storage.errors import BadInput

GENERATOR, SETS, PROTOCOL, WHERE = "Generator", "Image sets", "Protocol", "Where it runs"


def option(panel: str, metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel=panel, show_default=False)


Job = Annotated[str, Argument(metavar="JOB", help="A job's id, or the start of it.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Store = Annotated[
    str | None, option(WHERE, "URL", "A folder or s3://BUCKET/PREFIX. Default: your data folder.")
]
Broker = Annotated[str | None, option(WHERE, "URL", "The fleet's Redis, as redis://HOST:6379/0.")]
Device = Annotated[str | None, option(WHERE, "D", "Such as cpu or cuda:1. Default: CUDA if any.")]
Protocol = Annotated[
    list[str] | None,
    option(
        PROTOCOL,
        "NAMES",
        "tensorflow (default), pytorch-fid, clean-fid, torchmetrics, torchvision or dinov2.",
    ),
]
Weights = Annotated[str | None, option(PROTOCOL, "FILE", "The network's weights, not downloaded.")]
Precision = Annotated[
    str | None,
    option(PROTOCOL, "P", "float32 (default), or float16: faster, and another protocol."),
]
Metrics = Annotated[
    list[str] | None,
    option(
        PROTOCOL,
        "NAMES",
        "Beside fid: sfid, is, is-adm, kid, precision, recall, density, coverage, fid-inf, copies.",
    ),
]
ShardSize = Annotated[int | None, option(WHERE, "N", "Images in a shard. Default: 1000.")]
BatchSize = Annotated[int | None, option(WHERE, "N", "Images in a batch. Default: by device.")]
Prepare = Annotated[str | None, option(SETS, "PRESET", "Crop and resize: adm:SIZE or course.")]
ValueRange = Annotated[str | None, option(SETS, "LOW,HIGH", "The range of float or 16-bit pixels.")]
Column = Annotated[
    str | None, option(SETS, "NAME", "Which array, column or file ending holds the images.")
]
Layout = Annotated[str | None, option(SETS, "AXES", "NHWC, NCHW or NHW, if the shape is unclear.")]
Generator = Annotated[str | None, option(GENERATOR, "NAME", "dcgan, diffusers or MODULE:FUNCTION.")]
Checkpoint = Annotated[
    str | None,
    option(GENERATOR, "PATH", "A file, folder or S3 URL; for diffusers, a hub name too."),
]
GeneratorOptions = Annotated[
    list[str] | None,
    Option("--option", metavar="KEY=VALUE", help="An argument for it.", rich_help_panel=GENERATOR),
]
Assets = Annotated[
    list[str] | None,
    Option("--asset", metavar="KEY=PATH", help="A further file for it.", rich_help_panel=GENERATOR),
]
Classes = Annotated[int | None, option(GENERATOR, "N", "The number of class labels.")]
Labels = Annotated[str | None, option(GENERATOR, "HOW", "balanced (default) or random.")]
Prompts = Annotated[
    str | None, option(GENERATOR, "FILE", "Captions: text lines, JSON, JSONL, CSV, TSV or Parquet.")
]
PromptsColumn = Annotated[str | None, option(GENERATOR, "NAME", "Which column holds the captions.")]
Exclude = Annotated[list[str] | None, option(SETS, "PATTERN", "Leave out these files. Repeatable.")]
MixedSizes = Annotated[
    bool,
    Option(
        "--mixed-sizes", help="A few far larger images belong to the set.", rich_help_panel=SETS
    ),
]
Recompute = Annotated[
    bool,
    Option(
        "--recompute",
        help="Compute the samples again, though they are stored.",
        rich_help_panel=WHERE,
    ),
]
Detach = Annotated[
    bool, Option("--detach", help="Submit it to the fleet and return.", rich_help_panel=WHERE)
]


def pairs(name: str, given: list[str] | None) -> dict[str, str]:
    """Repeated KEY=VALUE options."""
    found: dict[str, str] = {}
    for text in given or ():
        key, equals, value = text.partition("=")
        if not equals or not key.isidentifier() or key in found:
            raise BadInput(f"{name} {text!r} must be KEY=VALUE, with each key given once.")
        found[key] = value
    return found


def typed_pairs(name: str, given: list[str] | None) -> dict[str, Any]:
    from fidfleet.config.validation import typed_value

    return {key: typed_value(text) for key, text in pairs(name, given).items()}
