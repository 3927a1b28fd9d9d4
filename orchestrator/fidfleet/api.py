"""The Python API. Each function checks its arguments and calls into `run` or `results`."""

from collections.abc import Mapping, Sequence
from datetime import date
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

from fidfleet.config.option_sets import FORECAST, LIST, RUN, SCORE
from fidfleet.config.options import check_keywords, with_keywords
from fidfleet.config.training import TRAINING
from fidfleet.plan.file_sources import is_live
from fidfleet.progress import Progress
from fidfleet.results import listing
from fidfleet.results.comparison import Comparison, compare_jobs
from fidfleet.results.finished import finished_job, outputs_required
from fidfleet.results.lookup import find_job_id
from fidfleet.run.scoring import score_spec, submit_spec
from fidfleet.run.status import JobStatus, cancel_job, job_status, retry_job, wait_for
from fidfleet.workspace import Workspace
from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

StoreLocation = str | PathLike[str] | None
JobOrGroup = str | Result | Sequence[str | Result]


@with_keywords(SCORE, TRAINING)
def score(samples: Any = None, **options: Any) -> Result:
    """Score `samples`, or a `generator`, against a `reference`, and wait for the result.

    The keywords are the options of `fidfleet score`. Either set may also be an array, a tensor, a
    list of paths, a Dataset, a DataLoader or an iterator of batches. The reference may be a
    statistics file or a name in the store. The generator may be any function of a `Batch`.
    `options` and `assets` are dicts. With a `broker`, files and checkpoints are scored on a fleet.
    Raises `BadInput` for a request that cannot succeed, and `JobFailed` if the job ends without a
    result.
    """
    check_keywords(options, SCORE, TRAINING)
    given, training = {"samples": samples, **options}, TRAINING.parse(options, str)
    sets = [given[name] for name in ("samples", "reference") if given.get(name) is not None]
    if training.distributed or callable(given.get("generator")) or any(map(is_live, sets)):
        from fidfleet.run.live.scoring import score_live  # torch is slow to import

        return score_live(given, training)
    if training.keep_features is False:
        raise BadInput("keep_features=False is only for models and images in memory.")
    return score_spec(SCORE.parse(given, str))


@with_keywords(SCORE)
def submit(samples: Any = None, **options: Any) -> str:
    """Like `score`, but hand the job to a fleet and return its id once its inputs are uploaded."""
    check_keywords(options, SCORE)
    if callable(options.get("generator")):
        raise BadInput(
            "A function cannot be sent to a fleet. Save a checkpoint, and name its loader as "
            'generator="MODULE:FUNCTION". Or call fidfleet.score, which runs it in place.'
        )
    return submit_spec(SCORE.parse({"samples": samples, **options}, str))


def status(
    job: str | Result, *, store: StoreLocation = None, broker: str | None = None
) -> JobStatus:
    """Return a job's `state`, `progress` and `message`, and its `result` once it is done.

    Args:
        job: The job's id, a unique prefix of the id, its name, or its result.
        store: A folder or `s3://BUCKET/PREFIX`. The default comes from the settings.
        broker: The fleet's Redis URL. With it, the message can say why a job is waiting.
    """
    return job_status(_connect(store, broker), _job_id(job))


def wait(
    job: str, *, store: StoreLocation = None, broker: str | None = None, progress: bool = True
) -> Result:
    """Wait for a submitted job. Raises `JobFailed` if it ends without a result.

    Args:
        job: The id that `submit` returned, or the job's name.
        store: A folder or `s3://BUCKET/PREFIX`. The default comes from the settings.
        broker: The fleet's Redis URL. The default comes from the settings.
        progress: Whether to show progress on standard error.
    """
    workspace = _connect(store, broker)
    return wait_for(workspace, find_job_id(workspace.store, job), Progress(progress))


def cancel(job: str, *, everyone: bool = False, store: StoreLocation = None) -> None:
    """Withdraw your newest request for a job on a fleet, which stops once nobody wants it.

    Its finished shards are kept.

    Args:
        job: The job's id, a unique prefix of the id, or its name.
        everyone: Withdraw all the requests for it, those of other users too.
        store: A folder or `s3://BUCKET/PREFIX`. The default comes from the settings.
    """
    cancel_job(_connect(store), job, everyone)


def retry(job: str, *, store: StoreLocation = None) -> None:
    """Reopen a failed or cancelled job. Its earlier attempts no longer count against it.

    Args:
        job: The job's id, a unique prefix of the id, or its name.
        store: A folder or `s3://BUCKET/PREFIX`. The default comes from the settings.
    """
    retry_job(_connect(store), job)


def list_jobs(
    *,
    name: str | None = None,
    tags: Mapping[str, object] | None = None,
    since: str | date | float | None = None,
    state: str | None = None,
    limit: int | None = 50,
    store: StoreLocation = None,
) -> listing.JobList:
    """Return the store's `jobs`, newest first, and whether the limit left out `more`.

    Args:
        name: Only jobs with this name, in which * and ? are wildcards.
        tags: Only jobs with all of these tags.
        since: Only jobs from this date or time on, or within an age such as "7d".
        state: Only jobs in this state, such as "done" or "failed".
        limit: The most jobs to return, or None for all.
        store: A folder or `s3://BUCKET/PREFIX`. The default comes from the settings.
    """
    wanted = LIST.parse(dict(name=name, tags=tags, since=since, state=state, limit=limit), str)
    workspace = Workspace(RUN.parse({"store": store}, str))  # `connect` may write to the store
    return listing.list_jobs(workspace.retrying_store, wanted)


def compare(
    a: JobOrGroup,
    b: JobOrGroup,
    *,
    metric: str = "fid",
    forecast: int | None = None,
    store: StoreLocation = None,
) -> Comparison:
    """Test whether one job's score is better than another's by more than sampling noise.

    Args:
        a: A finished job's id, name or result. Or a list of them, one for each training run of a
            recipe, and then the interval covers retraining too.
        b: Another job or list, with the same protocol, reference and sample count.
        metric: Any metric that all the jobs have, and that has an error bar.
        forecast: Compare the FID that so many samples would give. The jobs' counts may then differ.
        store: A folder or `s3://BUCKET/PREFIX`. The default comes from the settings.
    """
    groups = [[each] if isinstance(each, str | Result) else list(each) for each in (a, b)]
    if not all(groups):
        raise BadInput("A group of runs is empty. Give at least one job on each side.")
    first, second = ([_job_id(job) for job in group] for group in groups)
    target = FORECAST.parse({"forecast": forecast}, str).forecast
    return compare_jobs(_connect(store), first, second, metric, target)


def features(job: str | Result, *, store: StoreLocation = None) -> tuple[np.ndarray, np.ndarray]:
    """Load the (N, D) float32 features of a job's samples and of its reference, in that order.

    Args:
        job: A finished job's id, name or result.
        store: A folder or `s3://BUCKET/PREFIX`. The default comes from the settings.
    """
    planned, _, inputs = finished_job(_connect(store).inputs, _job_id(job))
    if not planned.reference_outputs:
        raise BadInput(f"The reference of job {planned.id} is statistics, and has no features.")
    with outputs_required(planned):
        return inputs.samples.features, inputs.reference.features


def figures(
    job: str | Result,
    *,
    features: Sequence[int] = (2, 4, 5),
    store: StoreLocation = None,
    device: str | None = None,
) -> "dict[str, Figure]":
    """Draw the report's plots as matplotlib figures, named "pairs", "components" and "counts".

    Args:
        job: A finished job's id, name or result.
        features: The indices of the 2 to 8 features that the pair plot shows.
        store: A folder or `s3://BUCKET/PREFIX`. The default comes from the settings.
        device: The torch device for any heavy arithmetic.
    """
    from fidfleet.report.figures import draw_figures  # matplotlib is slow to import

    planned, _, inputs = finished_job(_connect(store).inputs, _job_id(job), device)
    with outputs_required(planned):
        return draw_figures(inputs, features)[0]


def _connect(store: StoreLocation, broker: str | None = None) -> Workspace:
    return Workspace.connect(RUN.parse({"store": store, "broker": broker}, name_of=str))


def _job_id(job: str | Result) -> str:
    return job if isinstance(job, str) else job.job
