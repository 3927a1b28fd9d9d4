"""Runs a generator over a shard, validates its output, and converts that to 8-bit RGB."""

import time
from collections import abc
from collections.abc import Iterator

import torch

from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.sets import Generator
from fidfleet_workers.generators.batch import Batch
from fidfleet_workers.generators.global_random import GlobalRandom
from fidfleet_workers.generators.loading import LoadedGenerator, reported_as_bad_input
from fidfleet_workers.generators.registry import BUILT_IN
from fidfleet_workers.runtime.devices import to_device
from fidfleet_workers.sources import value_range

_CHECK_SECONDS = 1.0  # between checks of the values, since each one waits for the device

ImageBatches = abc.Generator[torch.Tensor, None, None]


class Sampling:
    """One run of a generator over a range of samples, with statistics on its output values.

    Attributes:
        noise_batch_size: The batch size, if the generator drew from a global random state.
        float_range: The lowest and highest float value checked so far; None for uint8 output.
    """

    def __init__(self, record: Generator, loaded: LoadedGenerator, device: torch.device) -> None:
        """Prepare to sample from `loaded`, the generator that the job's `record` describes.

        A built-in generator is not checked against its value range: that range is known to be
        right, however far a poor model's samples fall outside it.
        """
        self._record, self._loaded, self._device = record, loaded, device
        self._unchecked: list[tuple[range, torch.Tensor]] = []
        self._random = GlobalRandom(device)
        self.noise_batch_size: int | None = None
        self.float_range: tuple[float, float] | None = None
        self._stated = None if record.name in BUILT_IN else record.value_range
        self._outside_sums, self._checked = torch.zeros(2, dtype=torch.float64, device="cpu"), 0
        self._unread = {"prompts": bool(record.prompts), "labels": bool(record.classes)}

    def batches(self, indices: range, batch_size: int) -> ImageBatches:
        """Generate the samples at `indices` as (N, 3, H, W) uint8 batches on the device.

        Raises BadInput for an invalid sample. Reading values back from the device forces a
        synchronisation, so they are checked only periodically and after the last batch. The error
        can therefore come after the invalid batch was yielded.
        """
        next_check = 0.0
        for start in range(0, len(indices), batch_size):
            span = indices[start : start + batch_size]
            pixels = self._to_pixels(self.call(span), span)
            self.noise_batch_size = batch_size if self._random.used else None
            if not start:
                self._loaded.check_imports()
            if time.monotonic() > next_check:
                self._check_values()
                next_check = time.monotonic() + _CHECK_SECONDS
            yield pixels
        self._check_values()
        self._loaded.check_imports()
        is_enough = len(indices) >= value_range.MIN_SAMPLES_TO_CHECK
        if self.float_range and not self._record.value_range and is_enough:
            value_range.check_not_too_narrow(self._record.name, *self.float_range)

    def call(self, span: range) -> object:
        """Call the generator for one batch, and return its output unchecked."""
        batch = Batch(self._record, span, self._device, self._loaded.prompts)
        with (
            reported_as_bad_input(f"Generating {_label(span)} with {self._record.name}"),
            self._loaded.torch_settings.applied(),
            self._random.seeded(batch.seeds[0]),
            torch.no_grad(),
            torch.autocast(self._device.type, enabled=False),
        ):
            images = self._loaded.sample(batch)
        # Reading a cached_property stores it in vars(batch), which shows what was used.
        self._unread = {n: was and n not in vars(batch) for n, was in self._unread.items()}
        return images

    @property
    def far_outside(self) -> tuple[float, float] | None:
        """The fractions of values far below and far above the stated value range.

        None if no range was stated, or no float values have been checked.
        """
        if not (self._stated and self._checked):
            return None
        below, above = (self._outside_sums / self._checked).tolist()
        return below, above

    def check_stated_range(self) -> None:
        """Raise BadInput if too many values so far lie far outside the stated value range."""
        if self._stated and self.far_outside:
            value_range.check_mostly_inside(self._record.name, self._stated, *self.far_outside)

    def notes(self) -> Iterator[str]:
        """Yield notes for the result: those from loading, and any options that had no effect."""
        yield from self._loaded.notes
        name = self._record.name
        for unread, option in (("prompts", "--prompts"), ("labels", "--classes")):
            if self._unread[unread]:
                yield f"{name} never read batch.{unread}, so {option} had no effect."
        if self._stated and self.float_range is None:
            yield f"{name} returns uint8 pixels, so --value-range had no effect."

    def _to_pixels(self, images: object, span: range) -> torch.Tensor:
        """Validate a batch's shape and dtype, queue its value check, and quantise it to uint8."""
        if not (
            isinstance(images, torch.Tensor)
            and images.ndim == 4
            and images.numel()
            and images.shape[:2] in ((len(span), 1), (len(span), 3))
            and (images.is_floating_point() or images.dtype == torch.uint8)
        ):
            found = type(images).__name__
            if isinstance(images, torch.Tensor):
                found = f"shape {tuple(images.shape)} and type {images.dtype}"
            raise BadInput(
                f"For {_label(span)}, {self._record.name} returned {found}. It must return a "
                f"uint8 or float tensor of shape ({len(span)}, 1 or 3, height, width)."
            )
        images = to_device(images.detach(), self._device)
        if images.is_floating_point():
            images = images.float()
            self._unchecked.append((span, self._summary(images.flatten(1))))
            return as_pixels(images, self._record.value_range or value_range.DEFAULT_RANGE)
        return as_pixels(images, None)

    def _summary(self, values: torch.Tensor) -> torch.Tensor:
        """Compute each sample's minimum, maximum and fractions far outside any stated range."""
        columns = [*values.aminmax(dim=1)]
        if self._stated:
            low, high = value_range.outlier_bounds(*self._stated)
            columns += [far.sum(dim=1) / values.shape[1] for far in (values < low, values > high)]
        return torch.stack(columns, dim=1)

    def _check_values(self) -> None:
        """Check the queued batch summaries for NaN, infinity and an implausible value range."""
        for span, summary in self._unchecked:
            extremes, far = summary.cpu().tensor_split([2], dim=1)
            if not (finite := extremes.isfinite().all(dim=1)).all():
                raise BadInput(
                    f"Sample {span[int(finite.int().argmin())]} of {self._record.name} has NaN or "
                    "infinite values. Check the checkpoint, or generate in float32."
                )
            low, high = extremes.min().item(), extremes.max().item()
            if not self._record.value_range:
                value_range.check_not_too_wide(f"{self._record.name} ({_label(span)})", low, high)
            earlier = self.float_range or (low, high)
            self.float_range = min(low, earlier[0]), max(high, earlier[1])
            if self._stated:
                self._outside_sums += far.sum(dim=0)
                self._checked += len(span)
        self._unchecked.clear()
        if self._checked >= value_range.MIN_SAMPLES_TO_CHECK:
            self.check_stated_range()


def as_pixels(images: torch.Tensor, limits: tuple[float, float] | None) -> torch.Tensor:
    """Quantise (N, 1 or 3, H, W) values within `limits` to uint8 RGB. None means 8-bit already.

    The result is always a copy, since a generator may write its next batch into the same buffer.
    """
    if limits:
        scale, offset = value_range.scale_and_offset(*limits)
        images = (images.float() * scale + offset).clamp_(0, 255)
    return images.to(torch.uint8, copy=True).expand(-1, 3, -1, -1)


def _label(span: range) -> str:
    return f"sample {span[0]}" if len(span) == 1 else f"samples {span[0]} to {span[-1]}"
