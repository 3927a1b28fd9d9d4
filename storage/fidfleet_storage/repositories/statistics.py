"""Means and covariances that were computed elsewhere and imported."""

import h5py
import numpy as np

from fidfleet_storage.backends.store import Store
from fidfleet_storage.digest import make_id, sha256
from fidfleet_storage.formats import hdf5, keys
from fidfleet_storage.formats.documents import ensure
from fidfleet_storage.moments import Gaussian


def write_statistics(store: Store, gaussians: dict[str, Gaussian]) -> str:
    """Store Gaussians under the kind of output that each stands in for; return their id."""
    statistics_id = make_id(
        {
            kind: [sha256(each.mean.tobytes()), sha256(each.covariance.tobytes())]
            for kind, each in gaussians.items()
        }
    )

    def fill(file: h5py.File) -> None:
        for kind, each in gaussians.items():
            hdf5.add(file, f"{kind}/mean", each.mean, "The imported mean")
            hdf5.add(file, f"{kind}/covariance", each.covariance, "The imported covariance")

    key = keys.statistics(statistics_id)
    ensure(store, key, lambda: hdf5.read(store, key).close(), lambda: hdf5.encode(key, fill))
    return statistics_id


def read_statistics(store: Store, statistics_id: str, kind: str) -> Gaussian:
    with hdf5.read(store, keys.statistics(statistics_id)) as file:
        return Gaussian(np.asarray(file[f"{kind}/mean"]), np.asarray(file[f"{kind}/covariance"]))
