"""Keeps the outputs that are added to a generated shard later on the same samples as its score.

A generator that draws from a global random state gives other samples at another batch size, and
on another kind of device.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import Missing, WorkerUnusable
from fidfleet_storage.records.job import ShardWork
from fidfleet_storage.records.protocol import PinnedProtocol
from fidfleet_storage.records.sets import Output
from fidfleet_storage.repositories.outputs import read_output, stored_outputs

FEATURE_TOLERANCE = 1e-2  # another device rounds a few generated pixels the other way


@dataclass(frozen=True, eq=False)
class EarlierSamples:
    """What the store holds of a shard whose generator used a global random state."""

    batch_size: int
    device: str
    features: Mapping[Output, np.ndarray]  # one output that this job can make again, if any

    def widened(self, work: ShardWork) -> ShardWork:
        return replace(work, outputs=tuple(dict.fromkeys([*work.outputs, *self.features])))

    def check(self, work: ShardWork, made: Mapping[Output, np.ndarray]) -> None:
        for output, stored in self.features.items():
            if relative_error(made[output], stored) > FEATURE_TOLERANCE:
                raise WorkerUnusable(
                    f"{work.images.label} does not give the samples here that it gave on "
                    f"{self.device}, whose features are stored. Run it on that kind of device, "
                    "draw only from batch.noise(), or add --recompute to make them all anew."
                )


def find_earlier(
    store: Store, work: ShardWork, protocols: Sequence[PinnedProtocol]
) -> EarlierSamples | None:
    if work.images.generator is None:
        return None
    usable = {protocol.id for protocol in protocols}
    outputs = [each for each in stored_outputs(store, work.shard.id) if each not in work.outputs]
    for output in sorted(outputs, key=lambda o: (o.protocol not in usable, o.protocol is None)):
        with suppress(Missing), (stored := read_output(store, work.shard.id, output)).file as file:
            if "provenance" not in file.attrs:
                continue
            provenance = stored.provenance
            if provenance.noise_batch_size is None:
                return None
            features = {output: stored.rows} if output.protocol in usable else {}
            return EarlierSamples(provenance.noise_batch_size, provenance.device, features)
    return None


def relative_error(made: np.ndarray, stored: np.ndarray) -> float:
    return float(np.linalg.norm(made - stored) / np.linalg.norm(made))
