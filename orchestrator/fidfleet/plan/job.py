"""Combines the samples, the reference, the protocols and the metrics into a job."""

from collections.abc import Sequence
from functools import cached_property

from fidfleet.config.specs import FileSpec, GeneratorSpec, MeasureSpec, ScoreSpec
from fidfleet.metrics.feature_set import PerSample
from fidfleet.metrics.metric import Metric
from fidfleet.metrics.registry import find_metrics, revisions_of
from fidfleet.plan.files import Listed, ListedFiles, draft_of, planned
from fidfleet.plan.generated import plan_generator, with_checkpoint
from fidfleet.plan.precision import settle_precision
from fidfleet.plan.prompt_order import check_prompt_order
from fidfleet.plan.reference import list_reference
from fidfleet.plan.requirements import check_count, check_forecast_of, check_reference
from fidfleet.plan.stager import InputStager
from fidfleet.results.features import output_record
from fidfleet_storage.digest import if_set, make_id
from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.job import Job
from fidfleet_storage.records.protocol import PinnedProtocol
from fidfleet_storage.records.sets import ImageSet, Output, Statistics
from fidfleet_workers.networks.protocols import find_protocol


def plan_job(spec: ScoreSpec, stager: InputStager) -> Job:
    """Turn a request into a job: hash its inputs, cut both sets into shards, and give it an id.

    `stager` collects the local files that the job will need.
    """
    planner = JobPlanner(spec, stager)
    samples = list_samples(spec.samples, planner.metrics, stager)
    planner.draft(samples)
    return planner.job_for(planned(samples))


def list_samples(
    spec: FileSpec | GeneratorSpec, metrics: Sequence[Metric], stager: InputStager
) -> Listed:
    """List the set to be scored, with its names if one of the `metrics` reads them."""
    shard_size = stager.workspace.settings.shard_size
    if isinstance(spec, GeneratorSpec):
        template = plan_generator(spec, shard_size, stager)
        return with_checkpoint(template, spec.model.checkpoint, stager)
    return ListedFiles(spec, shard_size, stager, any(metric.needs_names for metric in metrics))


class JobPlanner:
    """Plans all of a request but its samples. A watch or a sweep uses one for all its jobs."""

    def __init__(self, spec: ScoreSpec, stager: InputStager) -> None:
        self._spec, self._stager = spec, stager
        self.metrics = find_metrics(spec.measure.metrics, spec.forecast)
        self.protocols = pin_protocols(spec.measure, stager)

    def draft(self, samples: Listed) -> Job:
        """Check the request before any image is read. The job that this returns has no real ids."""
        return self._assemble(draft_of(samples), self._spec.forecast, is_draft=True)

    def job_for(self, samples: ImageSet) -> Job:
        """Return the job that scores a planned set of samples as the request asks."""
        return settle_precision(self.unsettled(samples), self._stager.store)

    def unsettled(self, samples: ImageSet) -> Job:
        """Like `job_for`, but with the id and precision that the request gives in any store."""
        return self._assemble(samples, self._spec.forecast)

    def job_toward(self, samples: ImageSet, full: int) -> Job:
        """Like `job_for`, but forecast the FID of `full` samples if the set has fewer."""
        job = self._assemble(samples, full if samples.count < full else None)
        return settle_precision(job, self._stager.store)

    def pin_float32(self) -> None:
        """Make the jobs that are planned from now on exact, where the request has "auto"."""
        self.protocols = tuple(each.as_computed(used_tf32=False) for each in self.protocols)

    def _assemble(self, samples: ImageSet, forecast: int | None, is_draft: bool = False) -> Job:
        check_forecast_of(samples, self.protocols, forecast)  # the reference may take long to hash
        check_prompt_order(samples, forecast, self._stager)
        metrics, outputs = find_metrics(self._spec.measure.metrics, forecast), self._spec.outputs
        reference = draft_of(self.listed_reference) if is_draft else self.reference
        kept = outputs.thumbnails, bool(outputs.save_samples)
        return assemble_job(self.protocols, metrics, samples, reference, *kept, forecast=forecast)

    @cached_property
    def listed_reference(self) -> Listed:
        """Listed after the samples, since training may overwrite a checkpoint in the meantime."""
        spec, protocol = self._spec, self.protocols[0]
        needs_images = any(metric.needs_reference_images for metric in self.metrics)
        return list_reference(spec.reference, spec.measure, protocol, self._stager, needs_images)

    @cached_property
    def reference(self) -> ImageSet:
        """The reference with its ids."""
        return planned(self.listed_reference)


def pin_protocols(measure: MeasureSpec, stager: InputStager) -> tuple[PinnedProtocol, ...]:
    """Look up the requested protocols, and record the exact weights and precision of each.

    Weights are identified by their hash. --weights applies to the first protocol, and to any other
    that has the same standard weights file.
    """
    protocols = [find_protocol(name) for name in measure.protocol]
    given = stager.attach(measure.weights) if measure.weights else None
    if given and given.folder:
        raise BadInput(f"--weights needs one file, and {measure.weights} is a folder.")
    custom = {protocols[0].weights: given.sha256} if given else {}
    return tuple(each.pin(custom.get(each.weights), measure.precision) for each in protocols)


def assemble_job(
    protocols: Sequence[PinnedProtocol],
    metrics: Sequence[Metric],
    samples: ImageSet,
    reference: ImageSet,
    thumbnails: bool = True,
    keep_images: bool = False,
    for_board: bool = False,
    forecast: int | None = None,
) -> Job:
    """Build a job from planned sets, after checking that its metrics can be computed on them.

    Pass it through `settle_precision` before it is run.

    Args:
        protocols: From `pin_protocols`. The first one gives the job's main score.
        metrics: From `find_metrics`, whose order is part of the job's id.
        samples: The planned set to score.
        reference: The planned real images, or their statistics.
        thumbnails: Store thumbnails of both sets, even if no metric reads them.
        keep_images: Store the samples at full size, for --save-samples.
        for_board: Whether it scores a board's entry. See `Job.is_for_board`.
        forecast: The number of samples whose FID is predicted, as `find_metrics` was given it.
    """
    check_reference(metrics, protocols, reference)
    check_count(metrics, samples.label, samples.count)
    check_forecast_of(samples, protocols, forecast)
    sample_outputs = outputs_of_samples(protocols, metrics, thumbnails, keep_images)
    names, revisions = tuple(metric.name for metric in metrics), revisions_of(metrics)

    # The id hashes all that could change the result. These parts and their order must stay. A newer
    # part counts only when it is set, so that jobs without it keep their ids.
    set_ids = [(each.id, [shard.id for shard in each.shards]) for each in (samples, reference)]
    parts = [protocol.id for protocol in protocols], names, set_ids, sample_outputs, for_board
    newer = if_set("revisions", revisions) | if_set("forecast", forecast)
    newer |= if_set("mixed_sizes", [samples.mixed_sizes, reference.mixed_sizes], [False, False])
    return Job(
        id=(make_id(*parts, newer) if newer else make_id(*parts))[:20],
        protocols=tuple(protocols),
        metrics=names,
        samples=samples,
        reference=reference,
        sample_outputs=sample_outputs,
        reference_outputs=outputs_of_reference(sample_outputs, metrics, reference.statistics),
        exhibits=for_board,
        revisions=revisions,
        forecast=forecast,
    )


def outputs_of_samples(
    protocols: Sequence[PinnedProtocol],
    metrics: Sequence[Metric],
    thumbnails: bool,
    keep_images: bool,
) -> tuple[Output, ...]:
    """Return what each shard of the samples must produce. The arguments are `assemble_job`'s."""
    reads: list[PerSample] = ["features", *(each for m in metrics for each in m.outputs)]
    outputs = [output_record(each, protocol) for protocol in protocols for each in reads]
    outputs.sort(key=lambda output: output.protocol is None)  # the order is part of the job's id
    if thumbnails:
        outputs.append(Output("thumbnails"))
    if keep_images:
        outputs.append(Output("images"))
    return tuple(dict.fromkeys(outputs))


def outputs_of_reference(
    of_samples: Sequence[Output], metrics: Sequence[Metric], statistics: Statistics | None
) -> tuple[Output, ...]:
    """Return those of the samples' outputs that the reference's shards must produce too."""
    readers = [metric for metric in metrics if metric.needs_reference_images]
    if statistics and not readers:
        return ()
    # Full-size images are only for --save-samples, and imported statistics already cover sFID.
    skipped = ("images", "spatial") if statistics else ("images",)
    read = {output.record for metric in readers for output in metric.sample_outputs}
    return tuple(o for o in of_samples if o in read or o.kind not in (*skipped, "values"))
