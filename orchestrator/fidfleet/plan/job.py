"""Puts two sets, the protocols and the metrics together as a job."""

from collections.abc import Sequence

from fidfleet.config.specs import Request
from fidfleet.metrics.registry import MetricKind, check_possible, find_metrics
from fidfleet.plan.files import FileSet, plan_files
from fidfleet.plan.generated import plan_generated
from fidfleet.plan.reference import plan_reference
from fidfleet.plan.stager import InputStager
from fidfleet_storage.digest import if_set, make_id
from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.job import Job
from fidfleet_storage.records.protocol import PinnedProtocol
from fidfleet_storage.records.sets import ImageSet, Output
from fidfleet_workers.networks.protocols import find_protocol
from fidfleet_workers.sources.container import ReadOptions
from fidfleet_workers.sources.preparation import parse_preparation


def plan_job(request: Request, stager: InputStager) -> Job:
    metrics = find_metrics(stager.workspace.settings.metrics)
    protocols = pin_protocols(stager)
    samples = plan_samples(request, stager.workspace.settings.shard_size, stager)
    reference = plan_reference_of(request, protocols[0], stager)
    pictures = [Output("thumbnails")] * request.thumbnails
    saved = [Output("images")] * bool(request.save_samples)
    return assemble_job(protocols, metrics, samples, reference, pictures + saved)


def plan_reference_of(request: Request, protocol: PinnedProtocol, stager: InputStager) -> ImageSet:
    metrics = find_metrics(stager.workspace.settings.metrics)
    return plan_reference(
        reference_files(request),
        protocol,
        protocol_was_named=request.protocol is not None,
        needs_images=any(metric.reference_images for metric in metrics),
        stager=stager,
    )


def plan_samples(request: Request, shard_size: int | None, stager: InputStager) -> ImageSet:
    if request.generator:
        return plan_generated(request, shard_size, stager)
    options = ReadOptions(request.column, request.layout, request.value_range, request.exclude)
    preparation = parse_preparation(request.prepare) if request.prepare else None
    wanted = FileSet(
        request.samples, options, preparation, request.n, request.seed, request.mixed_sizes
    )
    return plan_files(wanted, shard_size, stager)


def reference_files(request: Request) -> FileSet:
    return FileSet(
        request.reference,
        ReadOptions(
            request.reference_column,
            request.reference_layout,
            request.reference_value_range,
            request.reference_exclude,
        ),
        parse_preparation(request.reference_prepare) if request.reference_prepare else None,
        request.reference_count,
        request.reference_seed,
        request.mixed_sizes,
    )


def pin_protocols(stager: InputStager) -> tuple[PinnedProtocol, ...]:
    """--weights applies to the first protocol, and to any other with the same standard file."""
    settings = stager.workspace.settings
    protocols = [find_protocol(name) for name in settings.protocol]
    given = stager.attach(settings.weights) if settings.weights else None
    if given and given.folder:
        raise BadInput(f"--weights needs one file, and {settings.weights} is a folder.")
    return tuple(
        each.pin(
            given.sha256 if given and each.weights == protocols[0].weights else None,
            settings.precision,
        )
        for each in protocols
    )


def assemble_job(
    protocols: Sequence[PinnedProtocol],
    metrics: Sequence[MetricKind],
    samples: ImageSet,
    reference: ImageSet,
    pictures: Sequence[Output],
    exhibits: bool = False,
) -> Job:
    """Refuses a job whose metrics cannot be computed, before any work is done."""
    check_possible(metrics, protocols, samples, reference)
    kinds = dict.fromkeys(metric.output for metric in metrics)
    thumbnails = [Output("thumbnails")] * any(metric.thumbnails for metric in metrics)
    features = [Output(kind, protocol.id) for protocol in protocols for kind in kinds]
    sample_outputs = tuple(dict.fromkeys([*features, *thumbnails, *pictures]))
    reference_outputs = tuple(output for output in sample_outputs if output.kind != "images")
    if reference.statistics:
        wanted = any(metric.reference_images for metric in metrics)
        reference_outputs = tuple(o for o in reference_outputs if wanted and o.kind != "spatial")
    names = tuple(metric.name for metric in metrics)
    further = if_set("revisions", {m.name: m.revision for m in metrics if m.revision > 1}, {})
    further |= if_set("mixed_sizes", [samples.mixed_sizes, reference.mixed_sizes], [False, False])
    job_id = make_id(
        [protocol.id for protocol in protocols],
        names,
        [(images.id, [shard.id for shard in images.shards]) for images in (samples, reference)],
        sample_outputs,
        exhibits,
        *[further] * bool(further),
    )[:20]
    return Job(
        job_id,
        tuple(protocols),
        names,
        samples,
        reference,
        sample_outputs,
        reference_outputs,
        exhibits,
    )
