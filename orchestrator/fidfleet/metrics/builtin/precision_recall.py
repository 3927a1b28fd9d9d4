"""Precision and recall (Kynkäänniemi et al., 2019), density and coverage (Naeem et al., 2020).

Each puts a ball around every feature vector, reaching to its k-th nearest neighbour in its own
set, and counts the vectors of the other set that fall inside.
"""

from fidfleet.metrics.metric import IN_MEMORY, Metric, MetricInputs, shared

_PRECISION_K, _DENSITY_K = 3, 5


@shared
def overlap(inputs: MetricInputs) -> dict[str, float]:
    """Compute all four metrics, by name, in one pass over the pairs of feature vectors."""
    import torch

    from fidfleet.metrics.neighbours import indices, nearest_within, squared_distances
    from fidfleet_workers.runtime.devices import limit_torch_threads, open_device

    device = open_device(inputs.device)
    fake = torch.from_numpy(inputs.samples.features).to(device)
    real = torch.from_numpy(inputs.reference.features).to(device)
    with limit_torch_threads():
        fake_radii = nearest_within(fake, _PRECISION_K)[:, -1]
        real_radii = nearest_within(real, _DENSITY_K)
        precise = torch.zeros_like(fake_radii, dtype=torch.bool)
        recalled, covered = torch.zeros(2, len(real), dtype=torch.bool, device=device)
        memberships = torch.zeros((), dtype=torch.int64, device=device)
        for i, j, block, minima in squared_distances(real, fake):
            # A ball can hold something only if it reaches the nearest vector in the block.
            near = indices(minima <= real_radii[i, -1])
            reached, radii = block[near], real_radii[i][near]
            precise[j] |= (reached <= radii[:, _PRECISION_K - 1, None]).any(dim=0)
            # Density and coverage exclude the ball's boundary.
            memberships += (reached < radii[:, -1, None]).count_nonzero()
            covered[i] |= minima < real_radii[i, -1]
            near = indices(block.amin(dim=0) <= fake_radii[j])
            recalled[i] |= (block.index_select(1, near) <= fake_radii[j][near]).any(dim=1)
    return {
        "precision": int(precise.sum()) / len(fake),
        "recall": int(recalled.sum()) / len(real),
        "density": int(memberships) / (_DENSITY_K * len(fake)),
        "coverage": int(covered.sum()) / len(real),
    }


def _metric(name: str, summary: str) -> Metric:
    return Metric(
        name,
        lambda inputs: overlap(inputs)[name],
        summary=summary,
        better="higher",
        needs_reference_images=True,
        min_images=_DENSITY_K + 1,
        max_images=IN_MEMORY,
    )


PRECISION = _metric("precision", "Share of samples that lie near real images")
RECALL = _metric("recall", "Share of real images that lie near samples")
DENSITY = _metric("density", "How many real neighbourhoods hold each sample")
COVERAGE = _metric("coverage", "Share of real neighbourhoods that hold a sample")
