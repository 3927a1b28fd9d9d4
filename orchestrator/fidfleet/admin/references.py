"""Adding a named reference to the store, and exporting its statistics."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fidfleet.config.specs import FileSpec, MeasureSpec
from fidfleet.metrics.registry import find_metrics
from fidfleet.plan.files import planned
from fidfleet.plan.job import assemble_job, pin_protocols
from fidfleet.plan.precision import settle_precision
from fidfleet.plan.reference import list_reference
from fidfleet.plan.stager import InputStager
from fidfleet.results.features import StoredFeatures
from fidfleet.run.jobs import run_job
from fidfleet_storage.backends.atomic import atomic_write
from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.labels import JobLabel
from fidfleet_storage.records.protocol import PinnedProtocol
from fidfleet_storage.records.sets import ImageSet
from fidfleet_storage.repositories import references


def add_reference(
    name: str, wanted: FileSpec, measure: MeasureSpec, stager: InputStager
) -> ImageSet:
    """Copy the images into the store and extract their features, so that no job needs the files."""
    references.check_name("reference", name)
    store, protocols = stager.store, pin_protocols(measure, stager)
    images = replace(planned(list_reference(wanted, measure, protocols[0], stager)), label=name)
    references.check_free(store, images)
    if not images.statistics:
        _extract(images, protocols, stager)
    stager.stage()
    references.save_reference(store, images)
    return images


def export_reference(
    name: str, path: Path, measure: MeasureSpec, stager: InputStager
) -> PinnedProtocol:
    """Write `mu` and `sigma` as pytorch-fid reads them, and return their protocol."""
    protocol, *_ = protocols = pin_protocols(measure, stager)
    images = references.get_reference(stager.store, name)
    if path.exists():
        raise BadInput(f"{path} exists. Give --out a new file.")
    if not images.statistics:
        _extract(images, protocols, stager)
    else:
        asked, protocol = protocol.name, images.statistics.protocol
        if measure.protocol_from != "default" and asked != protocol.name:
            raise BadInput(f"{name} holds statistics of protocol {protocol.name}, and no other.")
    stored = StoredFeatures(stager.inputs, images, protocol, is_reference=True)
    gaussian = stored.gaussian()
    protocol = protocol.as_computed(stored.used_tf32)
    with atomic_write(path) as temporary, temporary.open("wb") as file:
        np.savez(
            file,
            mu=gaussian.mean,
            sigma=gaussian.covariance,
            fidfleet_protocol=str(protocol),
            fidfleet_protocol_id=protocol.id,
            fidfleet_precision=protocol.precision,
        )
    return protocol


def _extract(images: ImageSet, protocols: Sequence[PinnedProtocol], stager: InputStager) -> None:
    """Extract a set's features by scoring it against itself, which computes each shard once."""
    job = assemble_job(protocols, find_metrics(["fid"]), images, images)
    job = settle_precision(job, stager.store)
    run_job(job, stager, label=JobLabel(tags={"reference": images.label}))
