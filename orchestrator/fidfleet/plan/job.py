"""Puts two sets, the protocols and the metrics together as a job."""

from collections.abc import Sequence

from fidfleet.config.specs import GeneratorSpec, MeasureSpec, ScoreSpec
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
    """Turn a request into a job: hash its inputs, cut both sets into shards, and give it an id."""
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
    """Fix each protocol's weights, by their hash, and its precision.

    --weights applies to the first protocol, and to any other with the same standard file.
    """
    protocols = [find_protocol(name) for name in measure.protocol]
    given = stager.attach(measure.weights) if measure.weights else None
    if given and given.folder:
        raise BadInput(f"--weights needs one file, and {measure.weights} is a folder.")
    return tuple(
        each.pin(
            given.sha256 if given and each.weights == protocols[0].weights else None,
            measure.precision,
        )
        for each in protocols
    )


def assemble_job(
    protocols: Sequence[PinnedProtocol],
    metrics: Sequence[Metric],
    samples: ImageSet,
    reference: ImageSet,
    thumbnails: bool = True,
    keep_images: bool = False,
    with_report: bool = False,
) -> Job:
    """Check that the metrics can be computed, and list the outputs that each shard must give.

    Args:
        protocols: The first one gives the job's main score.
        metrics: In the order that `find_metrics` gives.
        samples: The planned set to score.
        reference: The planned real images, or their statistics.
        thumbnails: Store thumbnails of both sets, even if no metric reads them.
        keep_images: Store the samples at full size, for --save-samples.
        with_report: Have the reduce draw and store the report's pictures, as boards do.
    """
    check_reference(metrics, protocols, reference)
    check_count(metrics, samples.label, samples.count)
    reads = ["partial" if o is None else o for m in metrics for o in (None, *m.outputs)]
    outputs = [output_record(each, protocol) for protocol in protocols for each in reads]
    outputs.sort(key=lambda output: output.protocol is None)  # the order is part of the job's id
    outputs += [Output("thumbnails")] * thumbnails + [Output("images")] * keep_images
    sample_outputs = tuple(dict.fromkeys(outputs))

    of_images = [metric for metric in metrics if metric.needs_reference_images]
    declared = {output_record(o, protocols[0]) for metric in of_images for o in metric.outputs}
    skipped = {"images", "spatial"} if reference.statistics else {"images"}
    reference_outputs = tuple(
        output
        for output in (sample_outputs if of_images or not reference.statistics else ())
        if output.kind not in skipped and (output in declared or not output.declared)
    )

    names, revisions = tuple(metric.name for metric in metrics), revisions_of(metrics)
    further = if_set("revisions", revisions)
    further |= if_set("mixed_sizes", [samples.mixed_sizes, reference.mixed_sizes], [False, False])
    job_id = make_id(
        [protocol.id for protocol in protocols],
        names,
        [(images.id, [shard.id for shard in images.shards]) for images in (samples, reference)],
        sample_outputs,
        with_report,
        *[further] * bool(further),
    )[:20]
    sets = samples, reference, sample_outputs, reference_outputs
    return Job(job_id, tuple(protocols), names, *sets, with_report, revisions)
