"""Reads precomputed statistics: the `mu` and `sigma` files of pytorch-fid, clean-fid and ADM."""

import zipfile
from dataclasses import dataclass

import numpy as np

from fidfleet_storage.errors import BadInput
from fidfleet_storage.moments import Gaussian, is_covariance
from fidfleet_workers.sources import names
from fidfleet_workers.sources.container import reading
from fidfleet_workers.sources.locations import find, open_file
from fidfleet_workers.sources.numpy_files import NpyHeader, npz_headers

_KEY_PAIRS = (("mu", "sigma"), ("ref_mu", "ref_sigma"), ("mean", "cov"), ("m", "s"))
_SPATIAL_KEYS = ("mu_s", "sigma_s")
_MAX_FEATURES = 16_384


@dataclass(frozen=True)
class StatisticsFile:
    """The contents of an npz of precomputed statistics.

    Attributes:
        gaussians: The statistics, keyed by the kind of shard output that they replace: "partial"
            for FID's features, and "spatial" for sFID's.
        has_images: Whether the file also holds an array of images.
        protocol: The protocol's name, for display. Only fidfleet's own exports record it.
        protocol_id: The protocol's id, likewise.
        is_tf32: Whether it is an export of features that were computed in TF32.
    """

    gaussians: dict[str, Gaussian]
    has_images: bool
    protocol: str | None
    protocol_id: str | None
    is_tf32: bool


def read_statistics_file(location: str) -> StatisticsFile | None:
    """Read and validate the statistics at a path or an S3 URL.

    Returns None if `location` is not an npz with a mean and a covariance under known names.
    """
    single = find(location).single if names.container_format(location) == "npz" else None
    if single is None:
        return None
    with reading(location), open_file(single) as file, zipfile.ZipFile(file) as archive:
        headers = npz_headers(archive)
        pairs = [pair for pair in _KEY_PAIRS if set(pair) <= headers.keys()]
        if not pairs:
            return None
        if len(pairs) > 1:
            raise BadInput(
                f"{location} holds several statistics: {'; '.join(map(' and '.join, pairs))}. "
                "Save the pair that you mean as mu and sigma."
            )
        gaussians = {
            kind: _read_gaussian(location, archive, headers, pair)
            for kind, pair in {"partial": pairs[0], "spatial": _SPATIAL_KEYS}.items()
            if set(pair) <= headers.keys()
        }
        protocol, protocol_id, precision = (
            str(_read(archive, name)) if name in headers else None
            for name in ("fidfleet_protocol", "fidfleet_protocol_id", "fidfleet_precision")
        )
        has_images = any(len(header.shape) in (3, 4) for header in headers.values())
        return StatisticsFile(gaussians, has_images, protocol, protocol_id, precision == "tf32")


def _read(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    return np.lib.format.read_array(archive.open(f"{name}.npy"), allow_pickle=False)


def _read_gaussian(
    location: str, archive: zipfile.ZipFile, headers: dict[str, NpyHeader], pair: tuple[str, str]
) -> Gaussian:
    """Read and validate the mean and covariance named `pair`, checking their shapes first."""
    advice = "Compute the statistics again."
    vector, matrix = (headers[name].shape for name in pair)
    if len(vector) != 1 or matrix != vector * 2 or not 0 < vector[0] <= _MAX_FEATURES:
        raise BadInput(
            f"In {location}, {pair[0]} has shape {vector} and {pair[1]} has shape {matrix}, "
            f"but they must be (D,) and (D, D). {advice}"
        )
    mean, covariance = (_read(archive, name).astype(np.float64) for name in pair)
    if not (np.isfinite(mean).all() and np.isfinite(covariance).all()):
        raise BadInput(f"{location} has NaN or infinite values in {' or '.join(pair)}. {advice}")
    if not is_covariance(covariance):
        raise BadInput(
            f"In {location}, {pair[1]} is not a covariance: it must be symmetric, "
            f"with no negative variance in any direction. {advice}"
        )
    return Gaussian(mean, (covariance + covariance.T) / 2)
