"""From a request to a result, or to an open job."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from fidfleet import saving
from fidfleet.plan.desk import Desk
from fidfleet.plan.job import plan_job
from fidfleet.progress import Progress
from fidfleet.request import Request
from fidfleet.reuse import discard_samples
from fidfleet.run import run_job, start_job
from fidfleet.workspace import Workspace
from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.job import Job
from fidfleet_storage.records.result import Result


@contextmanager
def open_desk(
    options: Mapping[str, object], progress: bool = True, check_broker: bool = True
) -> Iterator[Desk]:
    """Reaches the store and any broker first, since hashing a large set takes a while."""
    workspace = Workspace.connect(options)
    if check_broker and workspace.settings.broker:
        workspace.check_broker()
    with ExitStack() as lifetime:
        yield Desk(workspace, Progress(progress), lifetime)


def score_request(request: Request) -> Result:
    if request.save_samples:
        saving.check_destination(request.save_samples)
    with open_desk(vars(request), request.progress) as desk:
        job = _plan(request, desk)
        result = run_job(job, desk)
        if request.save_samples:
            saving.save_samples(desk.workspace.patient_store, job, request.save_samples)
        return result


def submit_request(request: Request) -> str:
    """Returns the job's id once its inputs are in the store, and so free to change."""
    if request.save_samples:
        raise BadInput(
            "--save-samples writes its files when the job ends, so it cannot be detached."
        )
    with open_desk(vars(request), request.progress) as desk:
        desk.workspace.check_broker()
        job = _plan(request, desk)
        start_job(job, desk)
        if not desk.workspace.broker.has_dispatcher():
            desk.progress.note("Nothing is dispatching. The job waits for `fidfleet orchestrator`.")
        return job.id


def _plan(request: Request, desk: Desk) -> Job:
    job = plan_job(request, desk)
    if request.recompute:
        discard_samples(job, desk)
    return job
