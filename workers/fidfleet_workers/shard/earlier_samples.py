"""Ensures that outputs added to a generated shard later come from the same samples as before.

A generator that draws from a global random state gives other samples at another batch size, and on
another kind of device.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import Missing, WorkerUnusable
from fidfleet_storage.formats import keys
from fidfleet_storage.records.job import ShardWork
from fidfleet_storage.records.protocol import PinnedProtocol
from fidfleet_storage.records.sets import Output
from fidfleet_storage.repositories.outputs import read_output, stored_outputs

FEATURE_TOLERANCE = 1e-2  # another device rounds a few generated pixels the other way


@dataclass(frozen=True, eq=False)
class EarlierSamples:
    """What the store holds of a shard whose generator used a global random state.

    Attributes:
        batch_size: The batch size of the earlier run, which must be used again.
        device: The name of the device that it ran on.
        features: One stored output that this job can recompute as a check, or none.
    """

    batch_size: int
    device: str
    features: Mapping[Output, np.ndarray]

    def add_check_output(self, work: ShardWork) -> ShardWork:
        """Return `work` with the output added that `check` compares."""
        return replace(work, outputs=tuple(dict.fromkeys([*work.outputs, *self.features])))

    def check(self, work: ShardWork, computed: Mapping[Output, np.ndarray]) -> None:
        """Raise `WorkerUnusable` unless the `computed` features match the stored ones."""
        for output, stored in self.features.items():
            if relative_error(computed[output], stored) > FEATURE_TOLERANCE:
                raise WorkerUnusable(
                    f"{work.images.label} does not give the samples here that it gave on "
                    f"{self.device}, whose features are stored. Run it on that kind of device, "
                    "draw only from batch.noise(), or add --recompute to generate them all again."
                )


def find_earlier(
    store: Store, work: ShardWork, protocols: Sequence[PinnedProtocol]
) -> EarlierSamples | None:
    """Look for stored outputs that a shard's new samples must match.

    Returns None if there are none, or if the samples do not depend on a global random state.
    """
    if work.images.generator is None:
        return None
    usable = {protocol.id for protocol in protocols}
    shard = work.shard.id
    own = {key for out in work.outputs for key in keys.usable_outputs(shard, out, work.precision)}
    outputs = [output for key, output in stored_outputs(store, shard).items() if key not in own]
    # Prefer features that this job can recompute, then other features, then the other outputs.
    for output in sorted(outputs, key=lambda o: (o.protocol not in usable, o.protocol is None)):
        with suppress(Missing), (stored := read_output(store, shard, output, "auto")).file as file:
            if "provenance" not in file.attrs:
                continue
            provenance = stored.provenance
            if provenance.noise_batch_size is None:
                return None
            features = {output: stored.rows} if output.protocol in usable else {}
            return EarlierSamples(provenance.noise_batch_size, provenance.device, features)
    return None


def relative_error(computed: np.ndarray, stored: np.ndarray) -> float:
    """Return the norm of the difference, relative to the norm of `computed`."""
    return float(np.linalg.norm(computed - stored) / np.linalg.norm(computed))
