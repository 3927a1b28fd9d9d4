"""From a request to a result, or to an open job."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from fidfleet.config.specs import Request
from fidfleet.plan.job import plan_job
from fidfleet.plan.stager import InputStager
from fidfleet.progress import Progress
from fidfleet.run import saving
from fidfleet.run.jobs import run_job, start_job
from fidfleet.run.reuse import discard_samples
from fidfleet.workspace import Workspace
from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.job import Job
from fidfleet_storage.records.result import Result


@contextmanager
def open_stager(
    options: Mapping[str, object], progress: bool = True, check_broker: bool = True
) -> Iterator[InputStager]:
    """Reaches the store and any broker first, since hashing a large set takes a while."""
    workspace = Workspace.connect(options)
    if check_broker and workspace.settings.broker:
        workspace.check_broker()
    with ExitStack() as lifetime:
        yield InputStager(workspace, Progress(progress), lifetime)


def score_request(request: Request) -> Result:
    if request.save_samples:
        saving.check_destination(request.save_samples)
    with open_stager(vars(request), request.progress) as stager:
        job = _plan(request, stager)
        result = run_job(job, stager)
        if request.save_samples:
            saving.save_samples(stager.workspace.retrying_store, job, request.save_samples)
        return result


def submit_request(request: Request) -> str:
    """Returns the job's id once its inputs are in the store, and so free to change."""
    if request.save_samples:
        raise BadInput(
            "--save-samples writes its files when the job ends, so it cannot be detached."
        )
    with open_stager(vars(request), request.progress) as stager:
        stager.workspace.check_broker()
        job = _plan(request, stager)
        start_job(job, stager)
        if not stager.workspace.broker.has_dispatcher():
            stager.progress.note(
                "Nothing is dispatching. The job waits for `fidfleet orchestrator`."
            )
        return job.id


def _plan(request: Request, stager: InputStager) -> Job:
    job = plan_job(request, stager)
    if request.recompute:
        discard_samples(job, stager)
    return job
