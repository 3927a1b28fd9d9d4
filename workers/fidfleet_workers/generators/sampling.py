"""Runs a generator over a shard, checks what it returns, and turns that into 8-bit RGB."""

import time
from collections.abc import Iterator

import torch

from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.sets import Generator
from fidfleet_workers import value_range
from fidfleet_workers.devices import to_device
from fidfleet_workers.generators.batch import Batch
from fidfleet_workers.generators.global_random import GlobalRandom
from fidfleet_workers.generators.loading import LoadedGenerator, blamed_on

_ENOUGH_TO_JUDGE = 100  # samples; the reducer judges the range of a whole set as well
_CHECK_SECONDS = 1.0  # reading a value waits for the device, so it is not done for every batch


class Sampling:
    def __init__(self, record: Generator, loaded: LoadedGenerator, device: torch.device) -> None:
        self._record, self._loaded, self._device = record, loaded, device
        self._unchecked: list[tuple[range, torch.Tensor]] = []
        self.random = GlobalRandom(device)
        self.float_range: tuple[float, float] | None = None

    def runs(self, indices: range, batch_size: int) -> Iterator[torch.Tensor]:
        """(N, 3, H, W) uint8 on the device. Raises, at the latest at the end, on a bad sample."""
        next_check = 0.0
        for start in range(0, len(indices), batch_size):
            span = indices[start : start + batch_size]
            batch = Batch(self._record, span, self._device, self._loaded.prompts)
            with (
                blamed_on(f"Generating {_name(span)} with {self._record.name}"),
                self.random.seeded(batch.seeds[0]),
                torch.no_grad(),
                torch.autocast(self._device.type, enabled=False),
            ):
                images = self._loaded.sample(batch)
            pixels = self._to_pixels(images, span)
            if time.monotonic() > next_check:
                self._check_values()
                next_check = time.monotonic() + _CHECK_SECONDS
            yield pixels
        self._check_values()
        self._loaded.check_imports()
        if self.float_range and not self._record.value_range and len(indices) >= _ENOUGH_TO_JUDGE:
            value_range.check_not_too_narrow(self._record.name, *self.float_range)

    def _to_pixels(self, images: object, span: range) -> torch.Tensor:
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
                f"For {_name(span)}, {self._record.name} returned {found}. It must return a "
                f"uint8 or float tensor of shape ({len(span)}, 1 or 3, height, width)."
            )
        images = to_device(images.detach(), self._device)
        if images.is_floating_point():
            images = images.float()
            self._unchecked.append((span, torch.stack(images.flatten(1).aminmax(dim=1), dim=1)))
            scale, offset = value_range.quantiser(*self._record.value_range or value_range.ASSUMED)
            images = (images * scale + offset).clamp_(0, 255)
        # Always a copy: a generator may write its next batch into the same buffer.
        return images.to(torch.uint8, copy=True).expand(-1, 3, -1, -1)

    def _check_values(self) -> None:
        for span, extremes in self._unchecked:
            extremes = extremes.cpu()
            if not (finite := extremes.isfinite().all(dim=1)).all():
                raise BadInput(
                    f"Sample {span[int(finite.int().argmin())]} of {self._record.name} has NaN or "
                    "infinite values. Check the checkpoint, or generate in float32."
                )
            low, high = extremes.min().item(), extremes.max().item()
            if not self._record.value_range:
                value_range.check_not_too_wide(f"{self._record.name} ({_name(span)})", low, high)
            earlier = self.float_range or (low, high)
            self.float_range = min(low, earlier[0]), max(high, earlier[1])
        self._unchecked.clear()


def _name(span: range) -> str:
    return f"sample {span[0]}" if len(span) == 1 else f"samples {span[0]} to {span[-1]}"
