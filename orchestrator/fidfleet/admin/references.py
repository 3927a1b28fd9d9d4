"""Adding a named reference to the store, and exporting its statistics."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fidfleet.metrics.registry import find_metrics
from fidfleet.plan.files import FileSet
from fidfleet.plan.job import assemble_job, pin_protocols
from fidfleet.plan.reference import plan_reference
from fidfleet.plan.stager import InputStager
from fidfleet.results.features import StoredSet
from fidfleet.run.jobs import run_job
from fidfleet.run.saving import replacing
from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.protocol import PinnedProtocol
from fidfleet_storage.records.sets import ImageSet, Output
from fidfleet_storage.repositories import references


def add_reference(
    name: str, wanted: FileSet, protocol_was_named: bool, stager: InputStager
) -> ImageSet:
    """Copy the images into the store and extract their features, so that no job needs the files."""
    references.check_name("reference", name)
    store = stager.workspace.retrying_store
    planned = plan_reference(wanted, pin_protocols(stager)[0], protocol_was_named, True, stager)
    images = replace(planned, label=name)
    references.check_free(store, images)
    if not images.statistics:
        _extract(images, stager)
    stager.stage()
    references.save_reference(store, images)
    return images


def export_reference(name: str, path: Path, stager: InputStager) -> PinnedProtocol:
    """Write `mu` and `sigma` as pytorch-fid reads them, and return their protocol."""
    store, protocol = stager.workspace.retrying_store, pin_protocols(stager)[0]
    images = references.get_reference(store, name)
    if path.exists():
        raise BadInput(f"{path} exists. Give --out a new file.")
    if not images.statistics:
        _extract(images, stager)
    else:
        asked, protocol = protocol.name, images.statistics.protocol
        if "protocol" in stager.workspace.settings.model_fields_set and asked != protocol.name:
            raise BadInput(f"{name} holds statistics of protocol {protocol.name}, and no other.")
    gaussian = StoredSet(store, images, protocol).gaussian()
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(
            file,
            mu=gaussian.mean,
            sigma=gaussian.covariance,
            fidfleet_protocol=str(protocol),
            fidfleet_protocol_id=protocol.id,
        )
    return protocol


def _extract(images: ImageSet, stager: InputStager) -> None:
    """A job that scores a set against itself computes each of its shards once."""
    metrics = find_metrics(["fid"])
    run_job(
        assemble_job(pin_protocols(stager), metrics, images, images, [Output("thumbnails")]), stager
    )
