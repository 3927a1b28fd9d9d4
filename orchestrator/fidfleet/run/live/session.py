"""One rank's store, networks and temporary files, for as long as it scores from memory."""

import logging
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace

import torch

from fidfleet.config.specs import RunSpec, ScoreSpec
from fidfleet.config.training import TrainingSpec
from fidfleet.metrics.registry import declared_outputs, find_metrics
from fidfleet.plan.job import assemble_job, outputs_of_reference, outputs_of_samples, pin_protocols
from fidfleet.plan.precision import settle_precision
from fidfleet.plan.stager import InputStager
from fidfleet.progress import Progress
from fidfleet.run import saving
from fidfleet.run.jobs import record_failure, run_job
from fidfleet.run.labelling import label_of, record_label
from fidfleet.run.live.ranks import Ranks
from fidfleet.run.local_executor import LocalExecutor
from fidfleet.workspace import Workspace
from fidfleet_storage.backends.layered import LayeredStore
from fidfleet_storage.backends.local import LocalStore
from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import BadInput, FidfleetError
from fidfleet_storage.formats import keys
from fidfleet_storage.records.job import Job
from fidfleet_storage.records.result import Result
from fidfleet_storage.records.sets import ImageSet, Output, Statistics
from fidfleet_storage.repositories.factors import factor_keys
from fidfleet_storage.repositories.joblog import JobLog
from fidfleet_workers.generators.user_code import CodePolicy
from fidfleet_workers.shard.runner import ShardRunner, Wanted

log = logging.getLogger(__name__)


class Session:
    """What one rank needs to compute shards, and rank 0 to reduce them and record the result.

    Live shards go into a temporary store in the cache folder. The reduce reads that store in front
    of the real one, and writes to it too. What is to be kept is moved across at the very end, so
    that a full disk or quota there cannot cost a score whose samples are gone.

    Creating a session waits for no other rank. `collect` and `finish` do.

    Attributes:
        spec: The request.
        scratch: The temporary store.
        layered: A stager whose store is `scratch` in front of the real one.
        stager: For planning. On rank 0 it has the real store, and on the others it is `layered`.
        computed: The ids of the shards that any rank has computed since the last result.
        temporary: The ids of the sets and shards that stay out of the real store.
        retained: The ids of the shards that are copied there and not moved, since this session will
            need them again, and could not replace them after a `gc`.
    """

    def __init__(
        self, spec: ScoreSpec, training: TrainingSpec, ranks: Ranks, device: torch.device | None
    ) -> None:
        """Open the store. `device` is where the images are, and is used unless one was set."""
        run, outputs = replace(spec.run, broker=None), spec.outputs
        if run.device is None and device and device.type != "cpu":
            run = replace(run, device=str(device))
        self.spec, self.ranks, self._notes = spec, ranks, list[str]()
        self.computed, self.temporary, self.retained = set[str](), set[str](), set[str]()
        keep = training.keep_features
        self.keeps_features = run.store is not None if keep is None else keep
        self.metrics = find_metrics(spec.measure.metrics, spec.forecast)
        # Thumbnails are pixels, so they travel between ranks only if a metric reads them.
        self._thumbnails = outputs.thumbnails and self.keeps_features and ranks.count == 1
        if outputs.save_samples and ranks.count > 1:
            raise BadInput("save_samples needs one process, since pixels stay on their rank.")
        with ExitStack() as lifetime:
            self._folder = lifetime.enter_context(Workspace(run).cache.scratch())
            self.scratch = LocalStore(self._folder / "live")
            real = self._connect(run)
            in_front = Workspace(run, LayeredStore(self.scratch, real.store))
            progress = Progress(outputs.progress and ranks.is_first)
            self.layered = InputStager(in_front, progress, lifetime.enter_context(ExitStack()))
            self.stager = replace(self.layered, workspace=real if ranks.is_first else in_front)
            self.protocols = pin_protocols(spec.measure, self.stager)
            runner = ShardRunner(run.device, self.stager.inputs, CodePolicy(), run.cuda_graphs)
            self.runner = lifetime.enter_context(closing(runner))
            self._everything = lifetime.pop_all()

    def close(self) -> None:
        """Unload the networks, and delete the temporary files."""
        self._everything.close()

    def wanted(self, is_reference: bool, statistics: Statistics | None = None) -> Wanted:
        """Return what to compute from the samples, or from a reference with any `statistics`."""
        keep_images = bool(self.spec.outputs.save_samples)
        outputs = outputs_of_samples(self.protocols, self.metrics, self._thumbnails, keep_images)
        if is_reference:
            outputs = outputs_of_reference(outputs, self.metrics, statistics)
        needed = [each for each in declared_outputs(self.metrics) if each.record in outputs]
        return Wanted(self.protocols, outputs, needed, self.spec.run.batch_size)

    def collect(self, shards: Sequence[Sequence[str]], wanted: Wanted, into: Store) -> None:
        """Move the outputs that rank 0 lacks `into` a store there. `shards` has each rank's ids."""
        if self.ranks.count == 1:
            return
        store, sender = self.layered.store, dict[tuple[str, ...], int]()
        for rank, ids in enumerate(shards):
            for usable in wanted.usable_keys(ids):
                sender.setdefault(usable, rank)
        missing = self.ranks.first(lambda: [ks for ks in sender if not any(map(store.exists, ks))])
        own = (usable for usable in missing if sender[usable] == self.ranks.rank)
        found = (next(filter(store.exists, usable), usable[0]) for usable in own)
        mine = ((key, store.get(key)) for key in found)
        self.ranks.send_to_first(mine, lambda item: into.create(*item))
        if not self.ranks.is_first:
            self.discard(shards[self.ranks.rank])

    def finish(self, samples: ImageSet, reference: ImageSet) -> Result:
        """Have rank 0 reduce two sets whose shards it has, and return the result on every rank."""
        os.utime(self._folder)  # or, after a week of training, it would be taken for abandoned
        result = self.ranks.first(lambda: self._reduce(self._job(samples, reference)))
        self.computed.clear()
        return result

    @contextmanager
    def recording_failure(self, samples: ImageSet | None, reference: ImageSet) -> Iterator[None]:
        """If the block fails to make the planned `samples`, record their job as failed."""
        try:
            yield
        except Exception as error:
            with suppress(FidfleetError):  # the caller needs the first error, and not this one
                if samples and self.ranks.is_first:
                    job, store = self._job(samples, reference), self.stager.store
                    JobLog(store).record_job(job)
                    record_label(store, job.id, label_of(self.spec), is_done=False)
                    record_failure(store, job, error)
            raise

    def forget(self, shards: set[str]) -> None:
        """Discard some shards that no later result will use."""
        self.discard(shards)
        self.temporary -= shards
        self.retained -= shards

    def discard(self, shards: Collection[str]) -> None:
        """Delete some shards from the temporary store."""
        for shard in shards:
            for key in (*self.scratch.keys(keys.shard(shard)), keys.sample_list(shard)):
                self.scratch.delete(key)

    def _connect(self, run: RunSpec) -> Workspace:
        """Open the real store. Only one that the user has set, and only on rank 0, must work."""
        try:
            if self.ranks.is_first:
                return Workspace.connect(run)
            (workspace := Workspace(run)).store.exists(keys.STORE_ID)
        except FidfleetError as error:
            if run.store and self.ranks.is_first:
                raise
            self._notes.append(f"This result was not recorded. {error}")
            workspace = Workspace(run, LocalStore(self._folder / "store"))
        return workspace

    def _job(self, samples: ImageSet, reference: ImageSet) -> Job:
        sets, kept = (samples, reference), (self._thumbnails, bool(self.spec.outputs.save_samples))
        job = assemble_job(self.protocols, self.metrics, *sets, *kept, forecast=self.spec.forecast)
        return settle_precision(job, self.layered.store)

    def _reduce(self, job: Job) -> Result:
        save_to, notes = self.spec.outputs.save_samples, list(self._notes)
        try:
            with (
                self.layered.nested() as stager,
                torch.autocast(self.runner.device.type, enabled=False),
            ):
                executor = LocalExecutor(stager, self.computed & job.work().keys())
                result = run_job(job, stager, executor=executor, label=label_of(self.spec))
                if save_to:
                    saving.save_samples(stager.inputs, job, save_to)
        finally:
            try:
                self._record(job)
            except FidfleetError as error:
                notes.append(f"This result was not recorded. {error}")
                log.warning("%s", notes[-1])
        return replace(result, notes=(*result.notes, *notes))

    def _record(self, job: Job) -> None:
        """Move what is to be kept into the real store, with shards before what refers to them."""
        left, copied = set(self._temporary_keys(job)), tuple(map(keys.shard, self.retained))
        for key in sorted(self.scratch.keys(""), key=lambda key: not key.startswith(keys.SHARDS)):
            if key not in left:
                self.stager.store.create(key, self.scratch.get(key))
                if not key.startswith(copied):
                    self.scratch.delete(key)
        self.temporary |= self.retained

    def _temporary_keys(self, job: Job) -> Iterator[str]:
        for name in self.temporary:
            yield from (*self.scratch.keys(keys.shard(name)), keys.sample_list(name))
        if job.reference.id in self.temporary:
            for protocol in job.protocols:
                yield from factor_keys(job.reference, protocol.id)
        if job.samples.kind == "live":
            yield from (keys.output(shard.id, Output("images")) for shard in job.samples.shards)
