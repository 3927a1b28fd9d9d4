"""Combines the samples, the reference, the protocols and the metrics into a job."""

from collections.abc import Sequence

from fidfleet.config.specs import GeneratorSpec, MeasureSpec, ScoreSpec
from fidfleet.metrics.feature_set import PerSample
from fidfleet.metrics.metric import Metric
from fidfleet.metrics.registry import find_metrics, revisions_of
from fidfleet.plan.files import plan_files
from fidfleet.plan.generated import plan_generator, with_checkpoint
from fidfleet.plan.reference import plan_reference
from fidfleet.plan.requirements import check_count, check_reference
from fidfleet.plan.stager import InputStager
from fidfleet.results.features import output_record
from fidfleet_storage.digest import if_set, make_id
from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.job import Job
from fidfleet_storage.records.protocol import PinnedProtocol
from fidfleet_storage.records.sets import ImageSet, Output
from fidfleet_workers.networks.protocols import find_protocol


def plan_job(spec: ScoreSpec, stager: InputStager) -> Job:
    """Turn a request into a job: hash its inputs, cut both sets into shards, and give it an id.

    `stager` collects the local files that the job will need.
    """
    metrics, protocols = find_metrics(spec.measure.metrics), pin_protocols(spec.measure, stager)
    if isinstance(spec.samples, GeneratorSpec):
        template = plan_generator(spec.samples, spec.run.shard_size, stager)
        samples = with_checkpoint(template, spec.samples.model.checkpoint, stager)
    else:
        with_names = any(metric.needs_names for metric in metrics)
        samples = plan_files(spec.samples, spec.run.shard_size, stager, with_names)
    needs_images = any(metric.needs_reference_images for metric in metrics)
    reference = plan_reference(spec.reference, spec.measure, protocols[0], stager, needs_images)
    thumbnails, images = spec.outputs.thumbnails, bool(spec.outputs.save_samples)
    return assemble_job(protocols, metrics, samples, reference, thumbnails, images)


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
) -> Job:
    """Build a job from planned sets, after checking that its metrics can be computed on them.

    Args:
        protocols: From `pin_protocols`. The first one gives the job's main score.
        metrics: From `find_metrics`, whose order is part of the job's id.
        samples: The planned set to score.
        reference: The planned real images, or their statistics.
        thumbnails: Store thumbnails of both sets, even if no metric reads them.
        keep_images: Store the samples at full size, for --save-samples.
        for_board: Whether it scores a board's entry. See `Job.is_for_board`.
    """
    check_reference(metrics, protocols, reference)
    check_count(metrics, samples.label, samples.count)
    # "partial" holds the features themselves, which every job computes.
    reads: list[PerSample] = ["partial", *(each for m in metrics for each in m.outputs)]
    outputs = [output_record(each, protocol) for protocol in protocols for each in reads]
    outputs.sort(key=lambda output: output.protocol is None)  # the order is part of the job's id
    if thumbnails:
        outputs.append(Output("thumbnails"))
    if keep_images:
        outputs.append(Output("images"))
    sample_outputs = tuple(dict.fromkeys(outputs))

    # The reference gets the same outputs, except full-size images, whatever its imported
    # statistics already cover, and declared outputs that no metric reads from the reference.
    readers = [metric for metric in metrics if metric.needs_reference_images]
    declared = {output_record(o, protocols[0]) for metric in readers for o in metric.outputs}
    skipped = {"images", "spatial"} if reference.statistics else {"images"}
    reference_outputs = tuple(
        output
        for output in (sample_outputs if readers or not reference.statistics else ())
        if output.kind not in skipped and (output in declared or not output.declared)
    )

    names, revisions = tuple(metric.name for metric in metrics), revisions_of(metrics)
    set_ids = [(each.id, [shard.id for shard in each.shards]) for each in (samples, reference)]
    parts = [protocol.id for protocol in protocols], names, set_ids, sample_outputs, for_board
    # These count only when they are set, so that jobs without them keep their earlier ids.
    optional = if_set("revisions", revisions)
    optional |= if_set("mixed_sizes", [samples.mixed_sizes, reference.mixed_sizes], [False, False])
    job_id = (make_id(*parts, optional) if optional else make_id(*parts))[:20]
    sets = samples, reference, sample_outputs, reference_outputs
    return Job(job_id, tuple(protocols), names, *sets, for_board, revisions)
