"""Runs images through the networks, and packs their rows into a shard's outputs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Self

import numpy as np
import torch

from fidfleet_storage.errors import BadInput
from fidfleet_storage.formats import keys
from fidfleet_storage.moments import Moments
from fidfleet_storage.records.result import Provenance
from fidfleet_storage.records.sets import Output, Preparation, Sample, Shard
from fidfleet_storage.repositories.outputs import encode_array, encode_partial, is_worth_a_scatter
from fidfleet_workers.generators.loading import reported_as_bad_input
from fidfleet_workers.generators.sampling import Sampling
from fidfleet_workers.networks.extractor import Extractor
from fidfleet_workers.networks.pipeline import run_batches
from fidfleet_workers.runtime import devices
from fidfleet_workers.runtime.versions import versions_in_use
from fidfleet_workers.shard.sample_output import SampleOutput
from fidfleet_workers.shard.thumbnails import thumbnails
from fidfleet_workers.sources.decode import DecodeStats
from fidfleet_workers.sources.preparation import prepare_all

_NETWORK_OUTPUTS = {"partial": "features", "spatial": "spatial"}
_WORTH_BLAS_THREADS = 512  # features. For fewer, its threads spin for longer than they work


@dataclass(frozen=True)
class Extracted:
    """The outputs of some consecutive images.

    Attributes:
        rows: For each output, a tensor with one row for each image. Most are still on the device.
        resolutions: The number of images of each "WIDTHxHEIGHT".
        tf32: The ids of the protocols with any rows that were computed in TF32.
    """

    rows: dict[Output, torch.Tensor]
    resolutions: Counter[str]
    tf32: frozenset[str] = frozenset()

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Concatenate the outputs of several runs of images."""
        resolutions = sum((part.resolutions for part in parts), Counter[str]())
        _check_one_size(parts[0].rows, resolutions)
        rows = {output: torch.cat([p.rows[output] for p in parts]) for output in parts[0].rows}
        return cls(rows, resolutions, frozenset().union(*(part.tf32 for part in parts)))


@dataclass(frozen=True)
class Extraction:
    """Computes some outputs from images, with networks that are already loaded.

    Attributes:
        outputs: What to compute.
        declared: The definitions of those `outputs` that metrics have declared.
        extractors: The networks, by the id of their protocol.
        device: Where they run.
        threads: The number of batches to process at once on a CPU.
        batch_size: The largest batch for a network.
    """

    outputs: Sequence[Output]
    declared: Sequence[SampleOutput]
    extractors: Mapping[str, Extractor]
    device: torch.device
    threads: int
    batch_size: int

    def run(
        self,
        runs: Iterable[torch.Tensor],
        count: int,
        samples: Sequence[Sample] | None,
        on_progress: Callable[[int], None],
    ) -> Extracted:
        """Compute the outputs of `count` images.

        Args:
            runs: The images in order, as (N, 3, H, W) uint8 tensors on the device.
            count: Their total number.
            samples: Their names and labels, if declared outputs may read them.
            on_progress: Given the number of images done so far.
        """
        resolutions, others = Counter[str](), defaultdict[Output, list[torch.Tensor]](list)

        def observed() -> Iterator[torch.Tensor]:
            """Pass the images on to the networks, computing all else that needs their pixels."""
            for run in runs:
                first = resolutions.total()
                for output in self.declared:
                    described = samples and samples[first : first + len(run)]
                    others[output.record].append(_rows_of(output, run, described))
                resolutions[f"{run.shape[3]}x{run.shape[2]}"] += len(run)
                _check_one_size(self.outputs, resolutions)
                if Output("images") in self.outputs:
                    others[Output("images")].append(run.permute(0, 2, 3, 1).cpu())
                yield run

        rows = run_batches(
            observed(), count, self._step, self.batch_size, self.device, self.threads, on_progress
        )
        rows |= {output: torch.cat(each) for output, each in others.items()}
        ids = filter(None, (output.protocol for output in self.outputs))
        return Extracted(
            rows, resolutions, frozenset(i for i in ids if self.extractors[i].uses_tf32)
        )

    def _step(self, batch: Sequence[torch.Tensor]) -> dict[Output, torch.Tensor]:
        ids = dict.fromkeys(output.protocol for output in self.outputs if output.protocol)
        named = {protocol: self.extractors[protocol](batch) for protocol in ids}
        return {
            output: named[output.protocol][_NETWORK_OUTPUTS[output.kind]]
            if output.protocol
            else thumbnails(batch)
            for output in self.outputs
            if output.protocol or output.kind == "thumbnails"
        }


@dataclass(frozen=True)
class ShardResult:
    """A finished shard in host memory, so that storing it can overlap with computing the next.

    `moments` has only those features that have enough rows to be stored with a scatter.
    """

    shard_id: str
    arrays: dict[Output, np.ndarray]
    moments: dict[Output, Moments]
    provenance: Provenance

    @classmethod
    def of(cls, label: str, shard: Shard, extracted: Extracted, provenance: Provenance) -> Self:
        """Sum a shard's features, and copy its outputs to the host. `label` names its set."""
        features = {output: rows for output, rows in extracted.rows.items() if output.protocol}
        moments = {}
        for output, rows in features.items():
            _check_finite(rows, label, shard.start)
            if is_worth_a_scatter(*rows.shape):
                moments[output] = _moments(rows)
        arrays = {output: devices.to_host(rows) for output, rows in extracted.rows.items()}
        tf32 = tuple(sorted(extracted.tf32)) or None
        counted = replace(provenance, resolutions=dict(extracted.resolutions), tf32=tf32)
        return cls(shard.id, arrays, moments, counted)

    def objects(self) -> Iterator[tuple[str, bytes]]:
        """Encode the outputs one at a time, and yield the key and bytes of each."""
        for output, array in self.arrays.items():
            key = keys.output(self.shard_id, output, self.provenance.used_tf32(output.protocol))
            if output.protocol:
                yield key, encode_partial(key, array, self.moments.get(output), self.provenance)
            else:
                yield key, encode_array(key, output, array, self.provenance)


def provenance_of(
    device: torch.device, stats: DecodeStats, sampling: Sampling | None
) -> Provenance:
    """Describe how a shard was made, from what decoding or else its `sampling` noticed."""
    return Provenance(
        device=devices.device_name(device),
        versions=versions_in_use(with_generator=sampling is not None),
        resolutions={},
        float_range=sampling.float_range if sampling else None,
        noise_batch_size=sampling.noise_batch_size if sampling else None,
        notes=tuple(sampling.notes()) if sampling else (),
        far_outside=sampling.far_outside if sampling else None,
        **asdict(stats),
    )


def prepared(run: torch.Tensor, preparation: Preparation | None) -> torch.Tensor:
    """Crop and resize (N, 3, H, W) uint8 images with Pillow, if there is a `preparation`."""
    if preparation is None:
        return run
    pixels = prepare_all(run.permute(0, 2, 3, 1).cpu().numpy(), preparation)
    return devices.to_device(torch.from_numpy(pixels), run.device).permute(0, 3, 1, 2)


def _check_one_size(outputs: Iterable[Output], resolutions: Counter[str]) -> None:
    if len(resolutions) > 1 and Output("images") in outputs:
        raise BadInput("--save-samples needs samples of one size. Add --prepare adm:SIZE.")


def _check_finite(features: torch.Tensor, label: str, start: int) -> None:
    if (bad := _first_not_finite(features)) is not None:
        raise BadInput(
            f"Image {start + bad} of {label} "
            "has NaN or infinite features. Check --weights, and use --precision float32."
        )


def _moments(features: torch.Tensor) -> Moments:
    if not features.is_cuda and features.shape[1] >= _WORTH_BLAS_THREADS:
        return Moments.of(features.cpu().numpy())
    centred = devices.to_cpu_if_mps(features).double()
    mean = centred.mean(dim=0)
    centred -= mean
    return Moments(len(centred), devices.to_host(mean), devices.to_host(centred.T @ centred))


def _rows_of(
    output: SampleOutput, run: torch.Tensor, samples: Sequence[Sample] | None
) -> torch.Tensor:
    with reported_as_bad_input(f"Computing {output.name!r}", "its metric"), torch.no_grad():
        rows = output.compute(run, samples).clone()  # it may be a view of the pixels
        if rows.shape[:1] != run.shape[:1]:
            raise ValueError(f"it must return one row for each image, and gave {tuple(rows.shape)}")
    return rows


def _first_not_finite(rows: torch.Tensor) -> int | None:
    finite = rows.isfinite().all(dim=1)
    return None if finite.all() else int(finite.int().argmin())
