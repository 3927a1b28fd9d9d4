"""How much each sample of a job moves each metric, which is all that a paired comparison needs.

It is stored for a generator in memory, whose features may not be kept and cannot be made again.
It is also stored with a forecast, since a sweep or a watch compares that job with many others,
and before a watch's `keep` frees a checkpoint's features.
"""

from collections.abc import Mapping

import numpy as np

from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import Missing
from fidfleet_storage.formats import hdf5, keys


def write_influences(store: Store, job_id: str, influences: Mapping[str, np.ndarray]) -> None:
    """Store one value for each sample, by the name of the metric."""
    key, description = keys.influences(job_id), "Each sample's influence on this metric"
    datasets = {name: (values, description) for name, values in influences.items()}
    store.create(key, hdf5.encode(key, datasets))


def find_influence(store: Store, job_id: str, metric: str) -> np.ndarray | None:
    """Return each sample's stored influence on a metric, or None if the job stored none."""
    try:
        with hdf5.read(store, keys.influences(job_id)) as file:
            return np.asarray(file[metric]) if metric in file else None
    except Missing:
        return None
