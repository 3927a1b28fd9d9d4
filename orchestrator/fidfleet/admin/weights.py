"""Copies network weights into the store, for workers that cannot download them."""

from pathlib import Path

from fidfleet.config.specs import MeasureSpec
from fidfleet.plan.job import pin_protocols
from fidfleet.plan.stager import InputStager
from fidfleet_storage.errors import BadInput, WorkerUnusable
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.records.protocol import PinnedProtocol
from fidfleet_workers.networks.weights import find_weights


def fetch_weights(measure: MeasureSpec, stager: InputStager) -> tuple[PinnedProtocol, ...]:
    """Download each protocol's weights, upload them to the store, and return the protocols."""
    protocols = pin_protocols(measure, stager)
    paths = [find_weights(protocol, stager.inputs) for protocol in protocols]
    files = [stager.attach(str(path)) for path in paths if path]
    stager.stage()
    for file in files:  # so that gc keeps them
        documents.write(stager.store, keys.WEIGHTS + file.sha256, file)
    return protocols


def weights_if_available(measure: MeasureSpec, stager: InputStager) -> tuple[bool, Path | None]:
    """Return whether one protocol's weights can be had, and their file if it needs one.

    Only the default protocol may go without, since any other was asked for.
    """
    protocol, *others = pin_protocols(measure, stager)
    if others:
        raise BadInput("This runs one protocol. Give --protocol one name.")
    try:
        return True, find_weights(protocol, stager.inputs)
    except WorkerUnusable as error:
        if measure.weights or protocol.name != MeasureSpec.protocol[0]:
            raise
        stager.progress.note(f"{error} Going on with random weights.")
        return False, None
