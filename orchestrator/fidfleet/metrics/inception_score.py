"""The Inception Score, from stored features and the network's last layer."""

import numpy as np
from scipy.special import entr, softmax

from fidfleet.evidence import Evidence
from fidfleet_storage.records.result import Metric
from fidfleet_workers.networks.inception import classifier

_SPLITS = 10
_SEED = 2020  # torch-fidelity's


def measure(evidence: Evidence) -> dict[str, Metric]:
    weights = evidence.weights.path(evidence.samples.protocol)
    assert weights is not None
    last_layer = classifier(weights).double().numpy()
    count = evidence.samples.images.count
    # Shuffled, because a split of a class-sorted set would hold only a few classes.
    sizes = np.diff(np.arange(_SPLITS + 1) * count // _SPLITS)
    splits = np.empty(count, int)
    splits[np.random.RandomState(_SEED).permutation(count)] = np.repeat(range(_SPLITS), sizes)

    marginals, entropies, start = np.zeros((_SPLITS, len(last_layer))), np.zeros(_SPLITS), 0
    for block in evidence.samples.blocks():
        probabilities = softmax(block @ last_layer.T, axis=1)
        shares = (splits[start : start + len(block)] == np.arange(_SPLITS)[:, None]) / sizes[
            :, None
        ]
        marginals += shares @ probabilities
        entropies += shares @ entr(probabilities).sum(axis=1)
        start += len(block)
    scores = np.exp(entr(marginals).sum(axis=1) - entropies)
    return {"is": Metric(float(scores.mean()), details={"deviation": float(scores.std())})}
