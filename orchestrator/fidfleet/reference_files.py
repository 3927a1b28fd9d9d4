"""Adding a named reference to the store, and exporting its statistics."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fidfleet import references
from fidfleet.evidence import StoredSet
from fidfleet.metrics.catalogue import find_metrics
from fidfleet.plan.desk import Desk
from fidfleet.plan.files import FileSet
from fidfleet.plan.job import assemble_job, pin_protocols
from fidfleet.plan.reference import plan_reference
from fidfleet.run import run_job
from fidfleet.saving import replacing
from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.protocol import PinnedProtocol
from fidfleet_storage.records.sets import ImageSet, Output


def add_reference(name: str, wanted: FileSet, protocol_was_named: bool, desk: Desk) -> ImageSet:
    """Copy the images into the store and extract their features, so that no job needs the files."""
    references.check_name("reference", name)
    store = desk.workspace.patient_store
    planned = plan_reference(wanted, pin_protocols(desk)[0], protocol_was_named, True, desk)
    images = replace(planned, label=name)
    references.check_free(store, images)
    if not images.statistics:
        _extract(images, desk)
    desk.stage()
    references.save_reference(store, images)
    return images


def export_reference(name: str, path: Path, desk: Desk) -> PinnedProtocol:
    """Write `mu` and `sigma` as pytorch-fid reads them, and return their protocol."""
    store, protocol = desk.workspace.patient_store, pin_protocols(desk)[0]
    images = references.get_reference(store, name)
    if path.exists():
        raise BadInput(f"{path} exists. Give --out a new file.")
    if not images.statistics:
        _extract(images, desk)
    else:
        asked, protocol = protocol.name, images.statistics.protocol
        if "protocol" in desk.workspace.settings.model_fields_set and asked != protocol.name:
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


def _extract(images: ImageSet, desk: Desk) -> None:
    """A job that scores a set against itself computes each of its shards once."""
    metrics = find_metrics(["fid"])
    run_job(
        assemble_job(pin_protocols(desk), metrics, images, images, [Output("thumbnails")]), desk
    )
