"""Plans the reference: a name in the store, a statistics file, or images."""

import logging
import os
from dataclasses import replace

from fidfleet.config.validation import as_option
from fidfleet.plan.files import FileSet, plan_files
from fidfleet.plan.stager import InputStager
from fidfleet_storage.digest import make_id
from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.protocol import PinnedProtocol
from fidfleet_storage.records.sets import ImageSet, Statistics
from fidfleet_storage.repositories.references import find_reference
from fidfleet_storage.repositories.statistics import write_statistics
from fidfleet_workers.networks.protocols import protocol_of
from fidfleet_workers.sources.names import printable
from fidfleet_workers.sources.statistics import StatisticsFile, read_statistics_file

log = logging.getLogger(__name__)


def plan_reference(
    wanted: FileSet,
    protocol: PinnedProtocol,
    protocol_was_named: bool,
    needs_images: bool,
    stager: InputStager,
) -> ImageSet:
    """`needs_images` says whether any metric needs more of the reference than its statistics."""
    shard_size, location = stager.workspace.settings.shard_size, wanted.location
    if location is None:
        return plan_files(wanted, shard_size, stager)
    if named := find_reference(stager.workspace.store, location):
        _check_unchanged(wanted, f"{location} is a named reference", takes_options=False)
        if os.path.exists(location):
            log.warning(
                "Using the reference named %s. For the path, write ./%s", location, location
            )
        return replace(named, mixed_sizes=named.mixed_sizes or wanted.mixed_sizes)
    stored = read_statistics_file(location)
    if stored is None:
        return plan_files(wanted, shard_size, stager)
    _check_unchanged(wanted, f"{location} holds finished statistics", stored.has_images)
    if stored.protocol_id not in (None, protocol.id):
        raise BadInput(
            f"{location} was made with one protocol ({stored.protocol}), and cannot be combined "
            f"with another ({protocol}). Use the same --protocol, --weights and --precision."
        )
    from_adm = stored.has_images and "spatial" in stored.gaussians and protocol.name == "tensorflow"
    if not (protocol_was_named or from_adm or stored.protocol_id):
        raise BadInput(
            f"{location} holds statistics, and does not say which protocol made them. Name it with "
            "--protocol: pytorch-fid for that tool's files, tensorflow for those of ADM or TTUR."
        )
    images = ImageSet("", printable(location), "files", ())
    if stored.has_images and needs_images:
        images = plan_files(wanted, shard_size, stager)
    statistics = _import(location, stored, protocol, stager)
    return replace(images, id=make_id(statistics.id), statistics=statistics)


def _check_unchanged(wanted: FileSet, reason: str, takes_options: bool) -> None:
    given = {"count": wanted.count, "prepare": wanted.preparation}
    for name, value in (given if takes_options else given | vars(wanted.options)).items():
        if value:
            raise BadInput(f"{reason}, so it takes no {as_option(f'reference_{name}')}.")


def _import(
    location: str, stored: StatisticsFile, protocol: PinnedProtocol, stager: InputStager
) -> Statistics:
    width, declared = len(stored.gaussians["partial"].mean), protocol_of(protocol)
    # Other weights may be a narrower model of the same family; the reducer checks those.
    if width != declared.features and (protocol.standard_weights or declared.inception):
        raise BadInput(
            f"{location} has statistics of {width} features, and protocol {protocol.name!r} "
            f"gives {declared.features}. Name the protocol that made them, or give images."
        )
    statistics_id = write_statistics(stager.workspace.retrying_store, stored.gaussians)
    return Statistics(statistics_id, protocol, "spatial" in stored.gaussians)
