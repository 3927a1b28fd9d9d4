"""The Inception Score, from stored features and the network's last layer."""

import numpy as np
import scipy

from fidfleet.metrics.metric import Metric, MetricInputs, shared
from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.result import MetricValue

_SPLITS = 10
_SEED = 2020  # torch-fidelity's
_ADM_BLOCK = 5000


@shared
def _scores(inputs: MetricInputs) -> dict[str, MetricValue]:
    """Compute "is" and "is-adm" in one pass. They differ only in how they split the samples."""
    from fidfleet_workers.networks.inception import classifier

    if (weights := inputs.weights()) is None:
        raise BadInput("The Inception Score needs the network's last layer. Give its `weights`.")
    last_layer = classifier(weights).double().numpy()
    count = inputs.samples.count
    # torch-fidelity shuffles, because a split of a class-sorted set would hold only a few classes.
    shuffled = np.empty(count, int)
    sizes = np.diff(np.arange(_SPLITS + 1) * count // _SPLITS)
    shuffled[np.random.RandomState(_SEED).permutation(count)] = np.repeat(range(_SPLITS), sizes)
    # ADM's evaluator takes the samples in order, and its last block may be a short one.
    splits = {
        "is": _Splits(shuffled, len(last_layer)),
        "is-adm": _Splits(np.arange(count) // _ADM_BLOCK, len(last_layer)),
    }
    for block in inputs.samples.blocks():
        probabilities = scipy.special.softmax(block @ last_layer.T, axis=1)
        entropies = scipy.special.entr(probabilities).sum(axis=1)
        for each in splits.values():
            each.add(probabilities, entropies)
    return {name: each.metric() for name, each in splits.items()}


class _Splits:
    """Accumulates the class probabilities and entropies of each split, as samples stream by."""

    def __init__(self, split_of_sample: np.ndarray, classes: int) -> None:
        self._splits, self._sizes = split_of_sample, np.bincount(split_of_sample)
        self._probabilities = np.zeros((len(self._sizes), classes))
        self._entropies = np.zeros(len(self._sizes))

    def add(self, probabilities: np.ndarray, entropies: np.ndarray) -> None:
        """Add the next block of samples to the sums of their splits."""
        own, self._splits = np.split(self._splits, [len(entropies)])
        present = np.unique(own)
        members = own == present[:, None]
        self._probabilities[present] += members @ probabilities
        self._entropies[present] += members @ entropies

    def metric(self) -> MetricValue:
        """Return the mean score over the splits, with its standard deviation."""
        used = self._sizes > 0
        sizes = self._sizes[used]
        marginals = self._probabilities[used] / sizes[:, None]
        scores = np.exp(scipy.special.entr(marginals).sum(axis=1) - self._entropies[used] / sizes)
        details = {"deviation": float(scores.std())} if len(scores) > 1 else {}
        return MetricValue(float(scores.mean()), details=details)


IS = Metric(
    "is",
    lambda inputs: _scores(inputs)["is"],
    summary="Inception Score, over 10 shuffled splits",
    better="higher",
    network="inception",
    min_images=_SPLITS,
)
IS_ADM = Metric(
    "is-adm",
    lambda inputs: _scores(inputs)["is-adm"],
    summary="Inception Score, as ADM's evaluator splits it",
    better="higher",
    network="inception",
)
