"""The [[watch]] tables of fidfleet.toml."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any
from zoneinfo import ZoneInfo

from pydantic import BaseModel, ConfigDict, Field

from fidfleet.config.option_sets import SCORE
from fidfleet.config.settings import FILE, read_settings_file
from fidfleet.config.specs import GeneratorSpec, ScoreSpec
from fidfleet.config.sweeps import DEFAULT_TOLERANCE, GivenTolerance, Tolerance
from fidfleet.config.validation import validating
from fidfleet_storage.errors import BadInput, unknown
from fidfleet_storage.repositories.references import check_name

NotNegative = Annotated[float, Field(ge=0)]
_SCORE_OPTIONS = SCORE.without("name", "checkpoint", "save_samples", "recompute", "progress")
_SCORE_KEYS = _SCORE_OPTIONS.options.keys()


class WatchConfig(BaseModel):
    """The keys of a watch that are not options of `score`.

    Attributes:
        checkpoints: A glob of local paths or S3 URLs.
        schedule: Five cron fields, or a number of seconds.
        marker: A file that appears in a checkpoint folder once it is complete.
        settle_seconds: How long a checkpoint must be unchanged before it is read.
        margin: The rise in FID that a regression must exceed, as a number or a percentage.
        tolerance: With `forecast`, the gain in FID that is not worth scoring at the full count.
        stale_hours: Alert after this long without a new checkpoint. 0 turns that off.
        keep: How many checkpoints hold their features and weights. None is all of them.
        webhook: A Slack-compatible URL for alerts.
    """

    model_config = ConfigDict(frozen=True)

    name: str
    checkpoints: str
    schedule: Annotated[int, Field(gt=0)] | str = "0 2 * * *"
    timezone: ZoneInfo = ZoneInfo("UTC")
    marker: str | None = None
    settle_seconds: NotNegative = 60
    margin: GivenTolerance = Tolerance(2, is_percentage=True)
    tolerance: GivenTolerance = DEFAULT_TOLERANCE
    stale_hours: NotNegative = 48
    keep: Annotated[int, Field(ge=1, strict=True)] | None = None
    webhook: str | None = Field(default=None, repr=False)


@dataclass(frozen=True)
class Watch:
    """A training run to follow, and how to score it. `spec` has everything but a checkpoint."""

    config: WatchConfig
    spec: ScoreSpec


def read_watches(only: str | None = None, overrides: Mapping[str, str] = {}) -> list[Watch]:
    """Parse the watches in ./fidfleet.toml.

    Args:
        only: The name of the one watch to return.
        overrides: The command's own --store and --broker, which win over those of a watch.
    """
    tables = read_settings_file().get("watch")
    if not isinstance(tables, list) or not tables or not all(isinstance(t, dict) for t in tables):
        raise BadInput(f"There is no [[watch]] table in ./{FILE}. Add one for each training run.")
    watches = [_parse(table, number, overrides) for number, table in enumerate(tables, start=1)]
    names = [watch.config.name for watch in watches]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise BadInput(f"Two watches in {FILE} are called {twice}. Rename one.")
    if only is not None and only not in names:
        raise unknown("watch", only, names)
    return [watch for watch in watches if only in (None, watch.config.name)]


def _parse(table: dict[str, Any], number: int, overrides: Mapping[str, str]) -> Watch:
    place = f"watch {table.get('name', number)} of {FILE}"
    table = {key.replace("-", "_"): value for key, value in table.items()}
    for key in table.keys() - _SCORE_KEYS - WatchConfig.model_fields.keys():
        raise unknown(f"key in {place}:", key, [*_SCORE_KEYS, *WatchConfig.model_fields])
    if "generator" not in table or ("samples" in table) == ("n" in table):
        raise BadInput(f"The {place} needs a generator, and one count such as samples = 50000.")

    def name_of(key: str) -> str:
        return f"{'samples' if key == 'n' else key or 'The settings'} in {place}"

    with validating(name_of):
        config = WatchConfig.model_validate(table)
    options = {"n" if key == "samples" else key: value for key, value in table.items()}
    spec = _SCORE_OPTIONS.parse({**options, **overrides}, name_of)
    if "tolerance" in table and not spec.forecast:
        raise BadInput(f"tolerance in {place} needs forecast. For regressions, set margin.")
    if isinstance(spec.samples, GeneratorSpec) and spec.forecast == spec.samples.sampling.n:
        raise BadInput(f"forecast in {place} must be above samples, or be left out.")
    check_name("watch", config.name)
    if taken := sorted(spec.outputs.tags.keys() & {"watch", "step"}):
        raise BadInput(f"tags in {place} cannot have {taken[0]}, which it sets itself. Rename it.")
    if "**" in config.checkpoints:
        raise BadInput(f"checkpoints in {place} cannot have **. Write one * for each folder.")
    return Watch(config, spec)


def store_of(name: str) -> str | None:
    """Return the store that the watch called `name` sets in ./fidfleet.toml, if any."""
    tables = read_settings_file().get("watch")
    for table in tables if isinstance(tables, list) else ():
        if isinstance(table, dict) and table.get("name") == name:
            return table.get("store")
    return None
