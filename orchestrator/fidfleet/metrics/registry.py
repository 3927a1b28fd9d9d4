"""Finds metrics by name: the built-in ones, and those that installed packages declare."""

import pkgutil
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points

from fidfleet.metrics import builtin
from fidfleet.metrics.metric import Metric
from fidfleet_storage.errors import BadInput, WorkerUnusable, describe, unknown
from fidfleet_storage.records.job import Job
from fidfleet_workers.shard.sample_output import SampleOutput

ENTRY_POINT_GROUP = "fidfleet.metrics"
FORECAST = "fid-forecast"

# The order of a job's metrics is part of its id. Any that are not listed here follow by name.
_ORDER = (
    "fid fid-forecast fid-inf sfid is is-adm kid precision recall density coverage copies "
    "duplicates"
)


def metric_names() -> list[str]:
    """List the names of all the metrics that are installed on this machine."""
    return sorted({*_built_in(), *entry_points(group=ENTRY_POINT_GROUP).names}, key=_position)


def find_metric(name: str) -> Metric:
    """Look up a built-in metric, or one that an installed package declares.

    Args:
        name: As `fidfleet metrics` lists it. A built-in name cannot be taken by a plug-in.
    """
    if name in _built_in():
        return _built_in()[name]
    plugins = entry_points(group=ENTRY_POINT_GROUP)
    if name not in plugins.names:
        raise unknown("metric", name, metric_names())
    try:
        if not isinstance(declared := plugins[name].load(), Metric):
            raise TypeError("it is not a fidfleet.Metric")
        beside = vars(import_module(plugins[name].module)).values()
        outputs = {
            o for m in (declared, *beside) if isinstance(m, Metric) for o in m.sample_outputs
        }
        if len({output.record for output in outputs}) < len(outputs):
            raise ValueError("two different SampleOutputs have the same name")
    except Exception as error:
        raise BadInput(
            f"The metric {name!r} does not load from {plugins[name].value} ({describe(error)}). "
            "Fix or uninstall its package."
        ) from error
    return replace(declared, name=name)


def find_metrics(names: Sequence[str], forecast: int | None = None) -> list[Metric]:
    """Look up `names`, add FID and any metrics that they bring, and sort them as jobs do.

    A `forecast`, which is the value of --forecast, adds its metric.
    """
    wanted = {"fid", *names, *(other for name in names for other in find_metric(name).brings)}
    if forecast:
        wanted.add(FORECAST)
    elif FORECAST in wanted:
        raise BadInput(
            f"{FORECAST} is not given with --metrics. Ask `score` for it with the count to "
            "predict for, as in --forecast 50000. A board takes no forecasts."
        )
    return [find_metric(name) for name in sorted(wanted, key=_position)]


def metrics_of(job: Job) -> list[Metric]:
    """Look up a job's metrics on this machine.

    Raises `WorkerUnusable` if one is missing, or differs from where the job was submitted.
    """
    try:
        metrics = [find_metric(name) for name in job.metrics]
    except BadInput as error:
        raise WorkerUnusable(f"{error} Install the package that declares it here too.") from error
    declared = {o.record for m in metrics for o in m.sample_outputs}
    planned = {output for output in job.sample_outputs if output.declared}
    if revisions_of(metrics) != job.revisions or declared != planned:
        raise WorkerUnusable(
            f"One of the metrics {', '.join(job.metrics)} has another revision here than where the "
            "job was submitted. Install the same versions on both machines."
        )
    return metrics


def sample_outputs_of(job: Job) -> list[SampleOutput]:
    """Return the definitions of the per-sample outputs that a job's metrics declare."""
    return declared_outputs(metrics_of(job))


def declared_outputs(metrics: Sequence[Metric]) -> list[SampleOutput]:
    """Return the per-sample outputs that some metrics declare, each once."""
    return list({o.record: o for metric in metrics for o in metric.sample_outputs}.values())


def revisions_of(metrics: Sequence[Metric]) -> dict[str, int] | None:
    """Return the revisions that are not 1, as jobs and boards record them.

    The keys are METRIC, and METRIC/OUTPUT for a per-sample output that a metric declares.
    """
    found = {metric.name: metric.revision for metric in metrics}
    found |= {f"{m.name}/{o.name}": o.revision for m in metrics for o in m.sample_outputs}
    return {name: revision for name, revision in found.items() if revision != 1} or None


def is_built_in(metric: Metric) -> bool:
    """Whether a metric ships with fidfleet, as opposed to coming from a plug-in."""
    return metric.name in _built_in()


def format_of(name: str) -> str:
    """Return a metric's format spec, or "" if its plug-in is gone, so that results still show."""
    try:
        return find_metric(name).format
    except BadInput:
        return ""


def _position(name: str) -> tuple[int, str]:
    order = _ORDER.split()
    return order.index(name) if name in order else len(order), name


@cache
def _built_in() -> dict[str, Metric]:
    found = pkgutil.iter_modules(builtin.__path__, f"{builtin.__name__}.")
    values = (value for module in found for value in vars(import_module(module.name)).values())
    metrics = {value for value in values if isinstance(value, Metric)}
    assert len(metrics) == len({each.name for each in metrics}), "two metrics have the same name"
    return {each.name: each for each in metrics}
