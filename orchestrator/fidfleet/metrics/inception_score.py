"""The Inception Score, from stored features and the network's last layer."""

import numpy as np
from scipy.special import entr, softmax

from fidfleet.results.features import MetricInputs
from fidfleet_storage.records.result import MetricValue
from fidfleet_workers.networks.inception import classifier

_SPLITS = 10
_SEED = 2020  # torch-fidelity's
_ADM_BLOCK = 5000


def measure(evidence: MetricInputs) -> dict[str, MetricValue]:
    weights = evidence.weights.path(evidence.samples.protocol)
    assert weights is not None
    last_layer = classifier(weights).double().numpy()
    count = evidence.samples.images.count
    # torch-fidelity shuffles, because a split of a class-sorted set would hold only a few classes.
    shuffled = np.empty(count, int)
    sizes = np.diff(np.arange(_SPLITS + 1) * count // _SPLITS)
    shuffled[np.random.RandomState(_SEED).permutation(count)] = np.repeat(range(_SPLITS), sizes)
    # ADM's evaluator takes the samples in order, and its last block may be a short one.
    splits = {
        "is": _Splits(shuffled, len(last_layer)),
        "is-adm": _Splits(np.arange(count) // _ADM_BLOCK, len(last_layer)),
    }
    for block in evidence.samples.blocks():
        probabilities = softmax(block @ last_layer.T, axis=1)
        entropies = entr(probabilities).sum(axis=1)
        for each in splits.values():
            each.add(probabilities, entropies)
    return {name: each.metric() for name, each in splits.items()}


class _Splits:
    """Sums for each split of the samples, which arrive in order."""

    def __init__(self, split_of_sample: np.ndarray, classes: int) -> None:
        self._splits, self._sizes = split_of_sample, np.bincount(split_of_sample)
        self._probabilities = np.zeros((len(self._sizes), classes))
        self._entropies = np.zeros(len(self._sizes))

    def add(self, probabilities: np.ndarray, entropies: np.ndarray) -> None:
        own, self._splits = np.split(self._splits, [len(entropies)])
        present = np.unique(own)
        members = own == present[:, None]
        self._probabilities[present] += members @ probabilities
        self._entropies[present] += members @ entropies

    def metric(self) -> MetricValue:
        used = self._sizes > 0
        sizes = self._sizes[used]
        marginals = self._probabilities[used] / sizes[:, None]
        scores = np.exp(entr(marginals).sum(axis=1) - self._entropies[used] / sizes)
        details = {"deviation": float(scores.std())} if len(scores) > 1 else {}
        return MetricValue(float(scores.mean()), details=details)
