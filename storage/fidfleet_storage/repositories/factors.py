"""A reference's merged and factored covariance, kept so that later jobs need not merge it."""

from collections.abc import Sequence

import numpy as np

from fidfleet_storage.backends.store import Store
from fidfleet_storage.digest import canonical, make_id
from fidfleet_storage.formats import documents, hdf5, keys
from fidfleet_storage.records.result import Provenance
from fidfleet_storage.records.sets import ImageSet


def factor_keys(images: ImageSet, protocol_id: str) -> tuple[str, str]:
    """Return the keys of a set's factored covariance: from exact features, and with any of TF32."""
    name = make_id(images.id, [shard.id for shard in images.shards], protocol_id)
    return keys.factor(name), keys.factor(name + keys.TF32)


def write_factor(
    store: Store, key: str, mean: np.ndarray, factor: np.ndarray, provenances: Sequence[Provenance]
) -> None:
    """Store a mean and a covariance, which is given as `factor @ factor.T`.

    `provenances` are those of the partials that were merged.
    """
    datasets = {
        "mean": (mean, "The mean of the features"),
        "factor": (factor, "The covariance is factor times its transpose"),
    }
    store.create(key, hdf5.encode(key, datasets, provenances=canonical(provenances).decode()))


def read_factor(store: Store, key: str) -> tuple[np.ndarray, np.ndarray, list[Provenance]]:
    """Return the mean, factor and provenances under `key`. A damaged object is deleted."""
    with hdf5.read_or_discard(store, key) as file:
        provenances = documents.parse(list[Provenance], file.attrs["provenances"])
        return np.asarray(file["mean"]), np.asarray(file["factor"]), provenances
