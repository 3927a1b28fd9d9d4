"""Encodes and reads a shard's outputs: partials, pictures and per-sample values."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import cast, get_args

import h5py
import numpy as np

from fidfleet_storage.backends.store import Store
from fidfleet_storage.digest import canonical
from fidfleet_storage.errors import Missing
from fidfleet_storage.formats import documents, hdf5, keys
from fidfleet_storage.formats.layout import list_keys
from fidfleet_storage.moments import Moments, PackedMoments
from fidfleet_storage.records.result import Provenance
from fidfleet_storage.records.sets import Output, OutputKind

_ROWS = "One row for each image, in the shard's order"
_SCATTER = "The sum of (x - mean)(x - mean)^T: its lower triangle, row after row"
_PICTURES = "8-bit RGB: image, row, column, channel"


def is_worth_a_scatter(count: int, width: int) -> bool:
    """Whether a partial of `count` rows of `width` features should hold its scatter matrix.

    A scatter takes the space of `width + 1` rows, however few were summed. Up to a quarter of that
    many, summing the rows again takes about as long as reading it. docs/storage.md has the figures.
    """
    return 4 * count > width


def encode_partial(
    key: str, features: np.ndarray, moments: Moments | None, provenance: Provenance
) -> bytes:
    """Encode a partial: a shard's (N, D) features, their mean, and any `moments`' scatter."""
    return _encode_partial(key, features, moments, canonical(provenance).decode())


def without_scatter(key: str, stored: "StoredOutput") -> bytes:
    """Encode a stored partial again, with the same features and provenance and no scatter."""
    # The provenance is copied as text, since parsing it would drop a newer release's fields.
    return _encode_partial(key, stored.rows, None, stored.file.attrs["provenance"])


def _encode_partial(
    key: str, features: np.ndarray, moments: Moments | None, provenance: str
) -> bytes:
    mean = moments.mean if moments else features.mean(axis=0, dtype=np.float64)
    datasets = {"features": (features, _ROWS), "mean": (mean, "The mean of the features")}
    if moments:
        triangle = np.concatenate([row[: i + 1] for i, row in enumerate(moments.scatter)])
        datasets["scatter"] = triangle, _SCATTER
    return hdf5.encode(
        key, datasets, count=len(features), provenance=provenance, has_scatter=int(bool(moments))
    )


def encode_array(key: str, output: Output, array: np.ndarray, provenance: Provenance) -> bytes:
    """Encode an output that has no moments: pictures, or the values that a metric declared."""
    datasets = {"values": (array, _ROWS)} if output.declared else {"pictures": (array, _PICTURES)}
    return hdf5.encode(key, datasets, provenance=canonical(provenance).decode())


@dataclass(frozen=True)
class StoredOutput:
    """An output whose checksum has been verified. Each part is decoded on first use."""

    file: h5py.File

    @cached_property
    def rows(self) -> np.ndarray:
        """One row for each image: its features, its (H, W, 3) uint8 picture, or declared values."""
        name = next(name for name in ("features", "pictures", "values") if name in self.file)
        return np.asarray(self.file[name])

    @cached_property
    def provenance(self) -> Provenance:
        """How the output was computed."""
        return documents.parse(Provenance, self.file.attrs["provenance"])

    @property
    def has_scatter(self) -> bool:
        """Whether a partial holds its scatter. Those that lack the attribute all do."""
        return bool(self.file.attrs.get("has_scatter", True))

    @property
    def packed(self) -> PackedMoments:
        """The moments of a partial that `has_scatter`."""
        mean, triangle = np.asarray(self.file["mean"]), np.asarray(self.file["scatter"])
        return PackedMoments(int(self.file.attrs["count"]), mean, triangle)


def read_output(
    store: Store, shard_id: str, output: Output, precision: str = "float32"
) -> StoredOutput:
    """Read one output of a shard, for a job of some `precision`.

    Raises `Missing` if it is absent, or damaged and so deleted.
    """
    *better, last = keys.usable_outputs(shard_id, output, precision)
    for key in better:
        with suppress(Missing):
            return StoredOutput(hdf5.read_or_discard(store, key))
    return StoredOutput(hdf5.read_or_discard(store, last))


def read_provenance(store: Store, shard_id: str, output: Output) -> Provenance | None:
    """Read how an output was computed.

    Returns None if the output is missing, or holds pictures that release 0.1.0 stored without a
    provenance.
    """
    with suppress(Missing), (stored := read_output(store, shard_id, output)).file as file:
        return stored.provenance if "provenance" in file.attrs else None
    return None


def stored_outputs(store: Store, shard_id: str) -> dict[str, Output]:
    """List a shard's outputs from all jobs by key, skipping kinds unknown to this release."""
    outputs, prefix = {}, keys.shard(shard_id)
    for key in list_keys(store, prefix):
        name = key.removeprefix(prefix).removesuffix(".h5").removesuffix(keys.TF32)
        kind, _, suffix = name.partition("-")
        if kind == "values":
            outputs[key] = Output("values", declared=suffix)
        elif kind in get_args(OutputKind):
            outputs[key] = Output(cast(OutputKind, kind), suffix or None)
    return outputs
