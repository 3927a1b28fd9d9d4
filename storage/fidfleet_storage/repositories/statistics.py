"""Means and covariances that were computed elsewhere and imported."""

import numpy as np

from fidfleet_storage.backends.store import Store
from fidfleet_storage.digest import make_id, sha256
from fidfleet_storage.formats import hdf5, keys
from fidfleet_storage.formats.documents import ensure
from fidfleet_storage.moments import Gaussian


def write_statistics(store: Store, gaussians: dict[str, Gaussian]) -> str:
    """Store imported Gaussians, keyed by the output kind that each replaces. Return their id."""
    hashes, datasets = {}, {}
    for kind, gaussian in gaussians.items():
        hashes[kind] = [sha256(gaussian.mean.tobytes()), sha256(gaussian.covariance.tobytes())]
        datasets[f"{kind}/mean"] = gaussian.mean, "The imported mean"
        datasets[f"{kind}/covariance"] = gaussian.covariance, "The imported covariance"
    statistics_id = make_id(hashes)
    key = keys.statistics(statistics_id)
    ensure(store, key, lambda: hdf5.read(store, key).close(), lambda: hdf5.encode(key, datasets))
    return statistics_id


def read_statistics(store: Store, statistics_id: str, kind: str) -> Gaussian:
    """Read the imported Gaussian that replaces outputs of `kind`, "partial" or "spatial"."""
    with hdf5.read(store, keys.statistics(statistics_id)) as file:
        return Gaussian(np.asarray(file[f"{kind}/mean"]), np.asarray(file[f"{kind}/covariance"]))
