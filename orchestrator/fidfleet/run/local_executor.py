"""Runs a job in the calling process."""

from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from fidfleet.dispatch import policy
from fidfleet.metrics.registry import sample_outputs_of
from fidfleet.plan.stager import InputStager
from fidfleet.results.features import StoredFeatures
from fidfleet.run.reduce import merge_and_check, reduce_job
from fidfleet_storage.errors import JobFailed, Missing
from fidfleet_storage.records.job import Event, Job, ShardWork
from fidfleet_storage.records.result import Result, ShardCounts
from fidfleet_storage.repositories.joblog import JobLog
from fidfleet_storage.repositories.outputs import missing_outputs
from fidfleet_workers.generators.user_code import CodePolicy
from fidfleet_workers.shard.writer import BackgroundWriter

if TYPE_CHECKING:
    from fidfleet_workers.shard.runner import ShardRunner


@dataclass(frozen=True)
class LocalExecutor:
    """Computes shards one at a time, reading the inputs in place instead of uploading them."""

    stager: InputStager

    def check(self, job: Job) -> None:
        with closing(self._runner()) as runner:
            _load_models(job, runner)

    def start(self, job: Job, pending: list[str]) -> None:
        self.run(job, pending)

    def run(self, job: Job, pending: list[str]) -> Result:
        JobLog(self.stager.store).record_job(job)
        work, computed, events = job.work(), set[str](), list[Event]()
        inputs, device = self.stager.inputs, self.stager.workspace.settings.device
        while True:  # repeats only if the reduce finds damaged or deleted shards
            if pending:
                self._compute(job, [work[shard] for shard in pending])
                computed.update(pending)
            counts = ShardCounts(len(computed), len(work) - len(computed))
            outcome = reduce_job(job, counts, inputs, device)
            if isinstance(outcome, Result):
                return outcome
            events += outcome
            pending = [event.task for event in outcome if event.task in work]
            if failure := policy.failure(job, events):
                raise JobFailed(f"{failure.message} Check the disk of {self.stager.store.url}.")
            self.stager.progress.note(f"Computing {len(pending)} damaged or deleted shards again.")

    def _runner(self) -> "ShardRunner":
        from fidfleet_workers.shard.runner import ShardRunner  # torch is slow to import

        settings = self.stager.workspace.settings
        return ShardRunner(settings.device, self.stager.inputs, CodePolicy(), settings.cuda_graphs)

    def _compute(self, job: Job, pending: list[ShardWork]) -> None:
        """Compute the `pending` shards, storing each in the background while the next one runs."""
        store, inputs, progress = self.stager.store, self.stager.inputs, self.stager.progress
        total = sum(each.shard.count for each in job.work().values())
        done = total - sum(each.shard.count for each in pending)
        samples = [each for each in pending if each.images is job.samples]
        reference = [each for each in pending if each.images is not job.samples]
        runner, writer, declared = self._runner(), BackgroundWriter(), sample_outputs_of(job)
        batch_size = self.stager.workspace.settings.batch_size

        def show(images: int) -> None:
            progress.advance_to(done + images)

        def compute(shards: list[ShardWork]) -> None:
            nonlocal done
            try:
                for each in shards:
                    # Another process may have finished the shard since this job began.
                    if outputs := missing_outputs(store, each):
                        work = replace(each, outputs=outputs)
                        computed = runner.compute(work, job.protocols, batch_size, show, declared)
                        writer.write(store, computed.objects())
                    done += each.shard.count
            finally:
                writer.wait()  # also after Ctrl-C, so that a finished shard is kept

        with closing(runner), progress.stage("Scoring", total, done):
            if not (samples and job.samples.generator):
                compute(samples + reference)
                return
            # Sampling is the expensive part, so every other step that can fail runs before it,
            # from the quickest to the slowest.
            _load_models(job, runner)
            compute(reference)
            if not job.is_for_board:
                stored = StoredFeatures(inputs, job.reference, job.protocols[0], is_reference=True)
                with suppress(Missing):  # the reduce will report the lost shard
                    merge_and_check(stored)
            compute(samples)


def _load_models(job: Job, runner: "ShardRunner") -> None:
    """Load the feature networks and any generator, so that a bad one fails early."""
    runner.prepare(job.protocols)
    if job.samples.generator:
        runner.try_generator(job.samples.generator)
