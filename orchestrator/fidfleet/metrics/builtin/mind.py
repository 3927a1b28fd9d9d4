"""The Monge Inception Distance (Berthet et al., 2026), with torch-fidelity's random numbers.

Both sets are projected onto random unit directions. In one dimension, the best way to match two
sets of equal size is to sort them. MIND is the mean squared gap between the matched values, times
three times the number of features, which brings it to about the scale of FID.
"""

import numpy as np

from fidfleet.metrics.feature_set import FeatureSet
from fidfleet.metrics.metric import Metric, MetricInputs
from fidfleet_storage.records.result import MetricValue

_DIRECTIONS, _SEED = 1000, 2020


def _compute(inputs: MetricInputs) -> MetricValue:
    import torch

    sets, random = (inputs.samples, inputs.reference), torch.Generator().manual_seed(_SEED)
    count, width = min(each.count for each in sets), next(inputs.samples.blocks()).shape[1]
    # The larger set is subsampled to the size of the smaller, before the directions are drawn.
    kept = [np.full(each.count, each.count == count) for each in sets]
    for mask in (mask for mask in kept if len(mask) > count):
        mask[torch.randperm(len(mask), generator=random, device="cpu")[:count].numpy()] = True
    drawn = torch.randn(_DIRECTIONS, width, generator=random, dtype=torch.float32, device="cpu")
    directions = drawn.numpy() / np.linalg.norm(drawn.numpy(), axis=1, keepdims=True)
    gaps = _sorted_projections(sets[0], kept[0], directions)
    gaps -= _sorted_projections(sets[1], kept[1], directions)
    mean = np.square(gaps, out=gaps).mean(dtype=np.float64)
    return MetricValue(3 * width * mean, details={"images_of_each_set": count})


def _sorted_projections(images: FeatureSet, kept: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Project the `kept` images onto each direction, streaming the features; sort each row."""
    projections = np.hstack([directions @ rows.T for rows in images.blocks_where(kept)])
    projections.sort()
    return projections


MIND = Metric(
    "mind",
    _compute,
    summary="Sliced Wasserstein distance of features",
    needs_reference_images=True,
    max_images=2_000_000,
)
