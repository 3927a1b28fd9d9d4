"""The entry points for scoring, which the command line and the Python API share."""

from fidfleet.config.specs import ScoreSpec
from fidfleet.plan.job import plan_job
from fidfleet.plan.stager import open_stager
from fidfleet.run import saving
from fidfleet.run.jobs import run_job, start_job
from fidfleet.run.labelling import label_of
from fidfleet.run.streaming import score_streaming
from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.result import Result


def score_spec(spec: ScoreSpec) -> Result:
    """Plan a job, run it in this process or on the fleet, and return its result."""
    if destination := spec.outputs.save_samples:
        saving.check_destination(destination)
    with open_stager(spec.run, spec.outputs.progress) as stager:
        if spec.run.broker or spec.outputs.recompute:
            job = plan_job(spec, stager)
            result = run_job(job, stager, spec.outputs.recompute, label=label_of(spec))
        else:
            job, result = score_streaming(spec, stager)
        if destination:
            saving.save_samples(stager.inputs, job, destination)
        return result


def submit_spec(spec: ScoreSpec) -> str:
    """Plan a job, submit it to the fleet, and return its id once its inputs are uploaded."""
    if spec.outputs.save_samples:
        raise BadInput(
            "--save-samples writes its files when the job ends, so it cannot be detached."
        )
    with open_stager(spec.run, spec.outputs.progress) as stager:
        stager.workspace.check_broker()  # raises if none is configured
        job = plan_job(spec, stager)
        start_job(job, stager, spec.outputs.recompute, label_of(spec))
        workspace, note = stager.workspace, "The job waits for `fidfleet orchestrator`."
        if workspace.log.has_open_round(job.id) and not workspace.broker.has_dispatcher():
            stager.progress.note(f"Nothing is dispatching. {note}")
        return job.id
