"""Plans the reference: a name in the store, a statistics file, or images."""

import logging
import os
from dataclasses import replace

from fidfleet.config.specs import FileSpec, MeasureSpec
from fidfleet.config.validation import as_option
from fidfleet.plan.file_sources import location_of
from fidfleet.plan.files import Listed, ListedFiles
from fidfleet.plan.stager import InputStager
from fidfleet_storage.digest import make_id
from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.protocol import PinnedProtocol
from fidfleet_storage.records.sets import ImageSet, Statistics
from fidfleet_storage.repositories.references import find_reference
from fidfleet_storage.repositories.statistics import write_statistics
from fidfleet_workers.networks.protocols import dtype_of, protocol_of
from fidfleet_workers.sources.names import printable
from fidfleet_workers.sources.statistics import StatisticsFile, read_statistics_file

log = logging.getLogger(__name__)


def list_reference(
    spec: FileSpec,
    measure: MeasureSpec,
    protocol: PinnedProtocol,
    stager: InputStager,
    needs_images: bool = True,
) -> Listed:
    """Look the reference up by name, or import it as statistics, or else list its images.

    Args:
        spec: What the user gave as the reference.
        measure: Says whether the user named the protocol, which a statistics file may omit.
        protocol: The protocol that any statistics must have been computed with.
        stager: Collects the reference's local files.
        needs_images: For a file with both statistics and images, whether to list the images too.
    """
    shard_size, location = stager.workspace.settings.shard_size, location_of(spec)
    if location is None:
        return ListedFiles(spec, shard_size, stager)
    if named := find_reference(stager.workspace.store, location):
        _check_unchanged(spec, f"{location} is a named reference", has_images=False)
        if os.path.exists(location):
            log.warning(
                "Using the reference named %s. For the path, write ./%s", location, location
            )
        return replace(named, mixed_sizes=named.mixed_sizes or spec.mixed_sizes)
    stored = read_statistics_file(location)
    if stored is None:
        return ListedFiles(spec, shard_size, stager)
    _check_unchanged(spec, f"{location} holds finished statistics", stored.has_images)
    if stored.protocol_id not in (None, protocol.id):
        raise BadInput(
            f"{location} was made with one protocol ({stored.protocol}), and cannot be combined "
            f"with another ({protocol}). Use the same --protocol, --weights and --precision."
        )
    from_adm = stored.has_images and "spatial" in stored.gaussians and protocol.name == "tensorflow"
    if not (measure.protocol_from == "request" or from_adm or stored.protocol_id):
        raise BadInput(
            f"{location} holds statistics, and does not say which protocol made them. Name it with "
            "--protocol: pytorch-fid for that tool's files, tensorflow for those of ADM or TTUR."
        )
    statistics = _import_statistics(location, stored, protocol, stager)
    if stored.has_images and needs_images:
        return ListedFiles(spec, shard_size, stager, statistics=statistics)
    return ImageSet(make_id(statistics.id), printable(location), "files", (), statistics=statistics)


def _check_unchanged(spec: FileSpec, reason: str, has_images: bool) -> None:
    """Refuse the options that would change a reference whose features are already fixed."""
    options, defaults = vars(spec).keys() - {"source", "seed", "mixed_sizes"}, vars(FileSpec)
    for name in ("count", "prepare") if has_images else sorted(options):
        if getattr(spec, name) != defaults[name]:
            raise BadInput(f"{reason}, so it takes no {as_option(f'reference_{name}')}.")


def _import_statistics(
    location: str, stored: StatisticsFile, protocol: PinnedProtocol, stager: InputStager
) -> Statistics:
    width, declared = len(stored.gaussians["partial"].mean), protocol_of(protocol)
    # Custom weights may be a narrower model of the same family, so the reduce checks their width.
    if width != declared.features and (protocol.standard_weights or declared.inception):
        raise BadInput(
            f"{location} has statistics of {width} features, and protocol {protocol.name!r} "
            f"gives {declared.features}. Name the protocol that made them, or give images."
        )
    statistics_id = write_statistics(stager.store, stored.gaussians)
    made_with = replace(
        protocol, precision="tf32" if stored.is_tf32 else dtype_of(protocol.precision)
    )
    return Statistics(statistics_id, made_with, "spatial" in stored.gaussians)
