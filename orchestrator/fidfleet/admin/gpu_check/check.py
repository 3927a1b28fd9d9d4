"""Runs the whole check of a device, and lays out its report."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from fidfleet.admin.gpu_check.agreement import Agreement, compare_with_cpu
from fidfleet.admin.gpu_check.rig import Rig, write_seeded_inception
from fidfleet.admin.gpu_check.timing import Timing, time_precisions
from fidfleet_storage import VERSION
from fidfleet_storage.errors import WorkerUnusable
from fidfleet_workers.runtime.cpus import usable_cpus
from fidfleet_workers.runtime.devices import device_name, open_device


@dataclass(frozen=True)
class DeviceReport:
    """The outcome of the check.

    Attributes:
        ok: Whether the device agrees with the CPU in everything.
        setting: The device, versions and weights, in words.
    """

    ok: bool
    setting: str
    agreements: list[Agreement]
    timings: list[Timing]

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield f"{self.setting}\n\n{'Against the CPU':42}{'Error':>9}{'Limit':>9}"
        for each in self.agreements:
            verdict = "ok" if each.passed else "FAILED"
            yield f"{verdict:8}{each.what:34}{each.error:9.1e}{each.limit:9.0e}"
        columns = "{:33}{:>9}{:>9}{:>9}{:>10}{:>10}{:>10}".format
        yield f"\n{'':33}{'Images a second':^29}".rstrip()
        yield columns("Precision", "Array", "PNG", "dcgan", "Error", "FID", "Moved by")
        for way in self.timings:
            rates = (f"{rate:,.0f}" for rate in (way.array_rate, way.png_rate, way.dcgan_rate))
            moved = f"{way.error:.1e}", f"{way.fid:.4f}", f"{way.moved_by:+.4f}"
            yield columns(way.way + " (TF32)" * way.used_tf32, *rates, *moved)
        yield (
            f"\nEach figure is from {self.timings[0].count:,} made-up images: an array of 32 "
            "pixels, PNG files of 256, or a\ndcgan's samples. The error and the FID are the "
            "array's, against an exact reference."
        )


def device_to_check(name: str | None) -> torch.device:
    """Open the named device. By default that is the GPU, which there must be."""
    device = open_device(name)
    if name is None and device.type == "cpu":
        raise WorkerUnusable("This machine has no GPU. To try the check anyway, give --device cpu.")
    return device


def check_device(
    device: torch.device, protocol: str, weights: Path | None, seeded: bool, count: int | None
) -> DeviceReport:
    """Compare a device with the CPU, and time each precision on it.

    Args:
        device: From `device_to_check`.
        protocol: The protocol to run.
        weights: The file of its weights, if it has any.
        seeded: Use seeded random weights for Inception in their place.
        count: The number of images for each timing, if not the default.
    """
    with tempfile.TemporaryDirectory(prefix="fidfleet-") as temporary:
        folder = Path(temporary)
        if seeded:
            protocol, weights = "tensorflow", write_seeded_inception(folder / "seeded.pth")
        open_rig = partial(Rig, folder, protocol, weights)
        agreements = list(compare_with_cpu(str(device), open_rig))
        timings = list(time_precisions(str(device), open_rig, folder, count))
    setting = (
        f"{device_name(device)}, {usable_cpus()} CPU cores, torch {torch.__version__}, "
        f"fidfleet {VERSION}, protocol {protocol}"
    )
    if seeded:
        setting += (
            ".\nThe weights are random, so the speeds hold but real weights' errors will differ"
        )
    return DeviceReport(all(each.passed for each in agreements), f"{setting}.", agreements, timings)
