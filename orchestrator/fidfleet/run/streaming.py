"""Scores files in this process while they are being hashed, so that each is read once.

A shard's id depends on its own images alone, so it can be computed before its job has an id.
"""

from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

from fidfleet.config.specs import ScoreSpec
from fidfleet.metrics.registry import sample_outputs_of
from fidfleet.plan.files import ListedFiles, planned
from fidfleet.plan.job import JobPlanner, list_samples
from fidfleet.plan.stager import InputStager
from fidfleet.run.jobs import RESUMES, recording_failure, run_job, work_left
from fidfleet.run.labelling import label_of, record_label
from fidfleet.run.local_executor import LocalExecutor, compute_shards, load_models, open_runner
from fidfleet_storage.records.job import Job, ShardWork
from fidfleet_storage.records.result import Result, ShardCounts
from fidfleet_storage.records.sets import Output
from fidfleet_storage.repositories.shard_lookup import unfinished

if TYPE_CHECKING:
    from fidfleet_workers.shard.runner import ShardRunner


def score_streaming(spec: ScoreSpec, stager: InputStager) -> tuple[Job, Result]:
    """Do what `plan_job` and then `run_job` do in one process."""
    planner = JobPlanner(spec, stager)
    samples = list_samples(spec.samples, planner.metrics, stager)
    draft = planner.draft(samples)
    early = _EarlyShards(draft, stager)
    if isinstance(samples, ListedFiles):
        early.compute(samples, draft.sample_outputs)
    # Whatever ended their streaming early, such as a fault, also comes before the reference.
    may_go_on = not isinstance(samples, ListedFiles) or (samples.is_hashed and not samples.was_slow)
    images = planned(samples)
    if may_go_on and isinstance(reference := planner.listed_reference, ListedFiles):
        early.compute(reference, draft.reference_outputs)
    job = planner.job_for(images)
    executor = LocalExecutor(stager, early.computed, early.runner)
    if early.error:  # the job has an id now, under which its failure can be recorded
        result, _ = work_left(job, stager, recompute=False)
        record_label(stager.store, job.id, label_of(spec), is_done=result is not None)
        with recording_failure(job, stager, executor):
            raise early.error
    result = run_job(job, stager, executor=executor, label=label_of(spec))
    computed = max(result.shards.computed, len(early.computed))  # it may be a stored result
    return job, replace(result, shards=ShardCounts(computed, len(job.work()) - computed))


class _EarlyShards:
    """Computes shards for a job that has only been drafted.

    Attributes:
        computed: The ids of those that the store lacked.
        runner: Opened for the first of them.
        error: What stopped it, if anything.
    """

    def __init__(self, draft: Job, stager: InputStager) -> None:
        self._draft, self._stager, self.computed = draft, stager, set[str]()
        self.runner: ShardRunner | None = None
        self.error: Exception | None = None

    def compute(self, files: ListedFiles, outputs: tuple[Output, ...]) -> None:
        """Compute some outputs for as many shards of a set as can be streamed."""
        if self.error or not outputs:
            return
        draft, stager, images = self._draft, self._stager, files.draft
        stage = stager.progress.stage(f"Scoring {images.label}", images.count)
        with stage, closing(files.stream()) as shards:
            work = (ShardWork(images, shard, outputs, draft.precision) for shard in shards)
            declared = sample_outputs_of(draft)
            try:
                self.computed |= compute_shards(draft.protocols, declared, self._open, stager, work)
            except KeyboardInterrupt:
                stager.progress.note(RESUMES)
                raise
            except Exception as error:
                self.error = error

    def _open(self) -> "ShardRunner":
        if self.runner is None:
            self.runner = self._stager.lifetime.enter_context(open_runner(self._stager))
            draft = self._draft
            # A generator that does not load must fail before the reference has been computed.
            work = replace(draft, reference_outputs=()).work() if draft.samples.generator else {}
            if unfinished(self._stager.store, work):
                load_models(draft, self.runner)
        return self.runner
