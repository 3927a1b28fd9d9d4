"""Runs a job in the calling process."""

from collections.abc import Callable, Iterable, Sequence, Set
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from fidfleet.dispatch import policy
from fidfleet.metrics.registry import sample_outputs_of
from fidfleet.plan.stager import InputStager
from fidfleet.results.features import StoredFeatures
from fidfleet.run.reduce import merge_and_check, reduce_job
from fidfleet_storage.errors import JobFailed, Missing
from fidfleet_storage.records.job import Event, Job, ShardWork
from fidfleet_storage.records.protocol import PinnedProtocol
from fidfleet_storage.records.result import Result, ShardCounts
from fidfleet_storage.records.sets import ImageSet
from fidfleet_storage.repositories.shard_lookup import missing_outputs
from fidfleet_workers.generators.user_code import CodePolicy
from fidfleet_workers.shard.sample_output import SampleOutput
from fidfleet_workers.shard.writer import BackgroundWriter

if TYPE_CHECKING:
    from fidfleet_workers.shard.runner import ShardRunner


@dataclass(frozen=True)
class LocalExecutor:
    """Computes shards one at a time, reading the inputs in place instead of uploading them.

    Attributes:
        stager: Holds the job's inputs.
        computed: The ids of any shards that the caller has just computed, for the result's counts.
        runner: One that may have the models loaded already. By default the job has its own.
        keeps_models: Whether they stay loaded in that `runner` for later jobs.
    """

    stager: InputStager
    computed: Set[str] = frozenset()
    runner: "ShardRunner | None" = None
    keeps_models: bool = False

    def check(self, job: Job) -> None:
        with self._runner() as runner:
            load_models(job, runner)

    def start(self, job: Job, pending: list[str]) -> None:
        self.run(job, pending)

    def run(self, job: Job, pending: list[str]) -> Result:
        work, computed, events = job.work(), set(self.computed), list[Event]()
        inputs, device = self.stager.inputs, self.stager.workspace.settings.device
        while True:  # repeats only if the reduce finds damaged or deleted shards
            if pending:
                self._compute(job, [work[shard] for shard in pending])
                computed.update(pending)
            if self.runner and not self.keeps_models:
                self.runner.close()  # the reduce may need the device's memory
            counts = ShardCounts(len(computed), len(work) - len(computed))
            outcome = reduce_job(job, counts, inputs, device)
            if isinstance(outcome, Result):
                return outcome
            events += outcome
            pending = [event.task for event in outcome if event.task in work]
            if failure := policy.failure(job, events):
                raise JobFailed(f"{failure.message} Check the disk of {self.stager.store.url}.")
            self.stager.progress.note(f"Computing {len(pending)} damaged or deleted shards again.")

    def compute_reference(self, job: Job, pending: list[str]) -> None:
        """Load the networks, compute the reference's `pending` shards, and check it as a whole."""
        work = job.work()
        with self._runner() as runner:
            runner.prepare(job.protocols)
        if reference := [work[shard] for shard in pending if work[shard].images is job.reference]:
            self._compute(job, reference)
        check_whole_reference(job.reference, job.protocols[0], self.stager)

    def _runner(self) -> AbstractContextManager["ShardRunner"]:
        return nullcontext(self.runner) if self.runner else open_runner(self.stager)

    def _compute(self, job: Job, pending: list[ShardWork]) -> None:
        """Compute the `pending` shards, with the samples of a generator last."""
        if live := [each.images for each in pending if each.images.kind == "live"]:
            raise JobFailed(
                f"Features of {live[0].label} are damaged or missing, and its images are no "
                "longer in memory. Score it again."
            )
        samples = [each for each in pending if each.images is job.samples]
        reference = [each for each in pending if each.images is not job.samples]
        declared, stager = sample_outputs_of(job), self.stager
        total = sum(each.shard.count for each in pending)
        with self._runner() as runner, stager.progress.stage("Scoring", total):
            compute = partial(compute_shards, job.protocols, declared, lambda: runner, stager)
            if not (samples and job.samples.generator):
                compute(samples + reference)
                return
            # Sampling is the expensive part, so every other step that can fail runs before it,
            # from the quickest to the slowest.
            load_models(job, runner)
            compute(reference)
            if not job.is_for_board:
                check_whole_reference(job.reference, job.protocols[0], stager)
            done = sum(each.shard.count for each in reference)
            compute(samples, done)


def open_runner(stager: InputStager) -> "closing[ShardRunner]":
    """Return a runner for this process's device, as a context manager that unloads its models."""
    from fidfleet_workers.shard.runner import ShardRunner  # torch is slow to import

    settings = stager.workspace.settings
    return closing(ShardRunner(settings.device, stager.inputs, CodePolicy(), settings.cuda_graphs))


def compute_shards(
    protocols: Sequence[PinnedProtocol],
    declared: Sequence[SampleOutput],
    runner: Callable[[], "ShardRunner"],
    stager: InputStager,
    shards: Iterable[ShardWork],
    done: int = 0,
) -> set[str]:
    """Compute what the store lacks of some shards, storing each while the next one runs.

    `runner` is called only if something is missing. `done` is the number of images that the
    progress bar shows already. Returns the ids of the shards that were computed.
    """
    writer, batch_size, computed = BackgroundWriter(), stager.workspace.settings.batch_size, set()

    def show(images: int) -> None:
        stager.progress.advance_to(done + images)

    try:
        for each in shards:
            if each.shard.id in computed:  # a set may have the same images twice
                writer.wait()
            if outputs := missing_outputs(stager.store, each):
                work = replace(each, outputs=outputs)
                result = runner().compute(work, protocols, batch_size, show, declared)
                writer.write(stager.store, result.objects())
                computed.add(each.shard.id)
            done += each.shard.count
            show(0)
    finally:
        writer.wait()  # also after Ctrl-C, so that a finished shard is kept
    return computed


def check_whole_reference(images: ImageSet, protocol: PinnedProtocol, stager: InputStager) -> None:
    """Merge a reference's shards, to find any fault of the whole set before sampling begins."""
    with suppress(Missing):  # the reduce will report the lost shard
        merge_and_check(StoredFeatures(stager.inputs, images, protocol, is_reference=True))


def load_models(job: Job, runner: "ShardRunner") -> None:
    """Load the feature networks and any generator, so that a bad one fails early."""
    runner.prepare(job.protocols)
    if job.samples.generator:
        runner.try_generator(job.samples.generator)
