"""Precision and recall (Kynkäänniemi et al., 2019), density and coverage (Naeem et al., 2020)."""

import numpy as np
import torch

from fidfleet.metrics.neighbours import nearest_within, squared_distances
from fidfleet.results.features import MetricInputs
from fidfleet_storage.records.result import MetricValue
from fidfleet_workers.runtime.devices import cpu_threads, open_device

_PRECISION_K, _DENSITY_K = 3, 5


def measure(evidence: MetricInputs) -> dict[str, MetricValue]:
    values = overlap(evidence.samples.features, evidence.reference.features, evidence.device)
    return {name: MetricValue(value) for name, value in values.items()}


def overlap(samples: np.ndarray, reference: np.ndarray, device: str | None) -> dict[str, float]:
    """All four from one pass over the pairs of (N, D) float32 rows."""
    chosen = open_device(device)
    fake, real = (torch.from_numpy(rows).to(chosen) for rows in (samples, reference))
    with cpu_threads():
        fake_radii = nearest_within(fake, _PRECISION_K)[:, -1]
        real_radii = nearest_within(real, _DENSITY_K)
        precise = torch.zeros_like(fake_radii, dtype=torch.bool)
        recalled, covered = torch.zeros(2, len(real), dtype=torch.bool, device=chosen)
        memberships = torch.zeros((), dtype=torch.int64, device=chosen)
        for i, j, block in squared_distances(fake, real):
            precise[i] |= (block <= real_radii[j, _PRECISION_K - 1]).any(dim=1)
            recalled[j] |= (block <= fake_radii[i, None]).any(dim=0)
            inside = block < real_radii[j, -1]  # the authors of these two leave the boundary out
            covered[j] |= inside.any(dim=0)
            memberships += inside.count_nonzero()
    return {
        "precision": int(precise.sum()) / len(fake),
        "recall": int(recalled.sum()) / len(real),
        "density": int(memberships) / (_DENSITY_K * len(fake)),
        "coverage": int(covered.sum()) / len(real),
    }
