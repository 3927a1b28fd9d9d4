"""The sets of options that commands take, and how those of `score` are split among its specs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from fidfleet.config import specs
from fidfleet.config.options import OptionSet, combined, options_of
from fidfleet.config.validation import NameOf, as_option
from fidfleet_storage.errors import BadInput

T = TypeVar("T", specs.MeasureSpec, specs.RunSpec)

# The fields of `FileSpec` whose public names are irregular.
_SAMPLE_NAMES = {"source": "samples", "count": "n"}
_REFERENCE_NAMES = {"source": "reference", "mixed_sizes": "mixed_sizes"}


def _settings_of(spec: type[T], heading: str) -> OptionSet[T]:
    """Like `options_of`, but the environment and fidfleet.toml supply what is not given."""

    def build(given: Mapping[str, Any], name_of: NameOf) -> T:
        from fidfleet.config.settings import load_settings  # pydantic is slow to import

        return load_settings(spec, given, name_of)

    return replace(options_of(spec, heading), build=build)


SAMPLING = options_of(specs.SamplingSpec, "Samples")
SAMPLE_FILES = options_of(specs.FileSpec, "Samples", lambda field: _SAMPLE_NAMES.get(field, field))
MODEL = options_of(specs.ModelSpec, "Generator")
REFERENCE = options_of(
    specs.FileSpec, "Reference", lambda field: _REFERENCE_NAMES.get(field, f"reference_{field}")
)
MEASURE = _settings_of(specs.MeasureSpec, "What to measure")
FORECAST = options_of(specs.ForecastSpec, "What to measure")
RUN = _settings_of(specs.RunSpec, "Where it runs")
OUTPUTS = options_of(specs.OutputSpec, "Outputs")
LIST = options_of(specs.ListSpec, "Which jobs")

_OF_GENERATORS = {*SAMPLING.options, *MODEL.options, "save_samples"}
_GENERATOR_ONLY = sorted(_OF_GENERATORS - SAMPLE_FILES.options.keys())
FILES_ONLY = sorted(SAMPLE_FILES.options.keys() - _OF_GENERATORS - REFERENCE.options.keys())


def parse_source(given: Mapping[str, Any], name_of: NameOf) -> specs.FileSpec | specs.ModelSpec:
    """Parse where the samples come from: existing files, or a generator.

    An option that belongs to the other kind of source is refused. `given` and `name_of` are as in
    `OptionSet.parse`.
    """
    if ("samples" in given) == ("generator" in given):
        raise _refusal("give either the samples or a generator, and not both", name_of)
    if "generator" in given:
        if wrong := next(filter(given.get, FILES_ONLY), None):
            hint = f"the reference takes {as_option('reference_' + wrong)}"
            raise _refusal(f"{as_option(wrong)} is for a set of files; {hint}", name_of)
        return MODEL.parse(given, name_of)
    if wrong := next(filter(given.get, _GENERATOR_ONLY), None):
        raise _refusal(f"{as_option(wrong)} needs --generator", name_of)
    return SAMPLE_FILES.parse(given, name_of)


def _build_score(given: Mapping[str, Any], name_of: NameOf) -> specs.ScoreSpec:
    if "reference" not in given:
        raise _refusal("give the real images with --reference", name_of)
    source = parse_source(given, name_of)
    if isinstance(source, specs.ModelSpec) and "n" not in given:
        raise _refusal("say how many samples to generate, as in -n 50000", name_of)
    return specs.ScoreSpec(
        specs.GeneratorSpec(source, SAMPLING.parse(given, name_of))
        if isinstance(source, specs.ModelSpec)
        else source,
        REFERENCE.parse(given, name_of),
        MEASURE.parse(given, name_of),
        RUN.parse(given, name_of),
        OUTPUTS.parse(given, name_of),
        FORECAST.parse(given, name_of).forecast,
    )


def _refusal(problem: str, name_of: NameOf) -> BadInput:
    return BadInput(f"{name_of('') or 'The request'}: {problem}.")


SCORE = combined(
    _build_score, SAMPLING, SAMPLE_FILES, MODEL, REFERENCE, MEASURE, FORECAST, RUN, OUTPUTS
)

ENTRY = combined(parse_source, SAMPLE_FILES, MODEL).without(*SAMPLING.options, "code")
"""What a board's entrant may choose. The board's rules set the sampling, and --code is barred."""
