"""Describes what a job's samples were made or read with, so that two jobs can be told apart."""

from collections.abc import Mapping, Sequence

from fidfleet_storage.digest import make_id
from fidfleet_storage.errors import redact
from fidfleet_storage.records.labels import JobLabel, value_text
from fidfleet_storage.records.result import SetSummary
from fidfleet_storage.records.sets import Attachment, Generator, HubModel, ImageSet

_HASH_DIGITS = 8


def options_of(samples: SetSummary | ImageSet, label: JobLabel) -> dict[str, str]:
    """Return the options of a job that are set, as text by name. Files show as a short hash."""
    options = _of_generator(samples.generator) if samples.generator else {}
    if samples.preparation:
        options["prepare"] = str(samples.preparation)
    return options | label.options


def differing(options: Sequence[Mapping[str, str]]) -> list[str]:
    """Return the names of the options that are not the same in all of some jobs."""
    names = dict.fromkeys(name for each in options for name in each)
    return [name for name in names if len({each.get(name) for each in options}) > 1]


def range_text(value_range: tuple[float, float]) -> str:
    """Write a range of pixel values, as in "-1 to 1"."""
    return "{:g} to {:g}".format(*value_range)


def _of_generator(generator: Generator) -> dict[str, str]:
    code = (generator.code or generator.snapshot) and make_id(generator.code, generator.snapshot)
    own = {
        "classes": generator.classes,
        "labels": generator.labels,
        "prompts": generator.prompts and generator.prompts.sha256[:_HASH_DIGITS],
        "value_range": generator.value_range and range_text(generator.value_range),
        "seed": generator.seed,
        "checkpoint": generator.checkpoint and _short_hash(generator.checkpoint),
        "code": code[:_HASH_DIGITS] if code else None,
    }
    given = {key: redact(value_text(value)) for key, value in generator.options.items()}
    for key, asset in generator.assets.items():
        name = asset.name if isinstance(asset, Attachment) else asset.repository
        given[key] = f"{name}@{_short_hash(asset)}"
    # A generator's own keyword may be called "classes" too.
    options = {
        f"generator.{key}" if key in (*own, "prepare") else key: text
        for key, text in sorted(given.items())
    }
    return options | {key: str(value) for key, value in own.items() if value is not None}


def _short_hash(file: Attachment | HubModel) -> str:
    return (file.sha256 if isinstance(file, Attachment) else file.commit)[:_HASH_DIGITS]
