"""The feature extractor: a protocol's resize, normalisation and network, loaded on a device."""

import logging
import pkgutil
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from fidfleet_storage.errors import BadInput, FidfleetError, WorkerUnusable, describe
from fidfleet_workers.networks import probe
from fidfleet_workers.networks.cuda_graph import CudaGraphNetwork
from fidfleet_workers.networks.protocols import Protocol, dtype_of
from fidfleet_workers.networks.resize import resize
from fidfleet_workers.runtime import devices
from fidfleet_workers.runtime.torch_settings import full_precision, tf32

log = logging.getLogger(__name__)

State = dict[str, torch.Tensor]
Network = Callable[[torch.Tensor], dict[str, torch.Tensor]]


class Extractor:
    """Computes the features of 8-bit images as a protocol specifies.

    Attributes:
        uses_tf32: Whether the precision "auto" has come to TF32, and not to exact float32.
        probe_error: How far TF32 moved the probe's features, if it was tried.
    """

    def __init__(
        self,
        protocol: Protocol,
        weights: Path | None,
        device: torch.device,
        precision: str,
        cuda_graphs: bool = False,
    ) -> None:
        """Load the protocol's network.

        Args:
            protocol: The resize, normalisation and network to use.
            weights: The weights file, or None for a network that needs none.
            device: Where the network runs.
            precision: "auto", "float32", or "float16", which needs a CUDA device.
            cuda_graphs: Whether to run the network as a CUDA graph, if the device is CUDA.
        """
        if precision == "float16" and device.type != "cuda":
            raise WorkerUnusable(
                f"--precision {precision} needs a GPU. Leave it out to run on {device}."
            )
        self._protocol, self._device = protocol, device
        self._dtype: torch.dtype = getattr(torch, dtype_of(precision))
        self._mean, self._std = (
            torch.tensor(values, dtype=torch.float32, device=device)[:, None, None]
            for values in (protocol.mean, protocol.std)
        )
        self.uses_tf32 = False
        self.probe_error: float | None = None
        try:
            load = pkgutil.resolve_name(protocol.network)
            self._network = _as_dict(load(weights, device, self._dtype))
            if precision == "auto" and devices.has_tf32(device):
                self.uses_tf32 = self._tf32_is_close()
            if cuda_graphs and device.type == "cuda":
                self._network = CudaGraphNetwork(self._network)
            if device.type == "cpu":  # a first call reorders the weights, before threads share them
                self([torch.zeros(2, 3, 8, 8, dtype=torch.uint8)])
        except FidfleetError:
            raise
        except Exception as error:
            raise WorkerUnusable(
                f"The network of protocol {protocol.name!r} does not load on {device} "
                f"({describe(error)}). Check --weights and --device."
            ) from error

    def __call__(self, groups: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        """Run one batch, and return the network's float32 outputs by name.

        `groups` are the parts of the batch: (N, 3, H, W) uint8 tensors on the device, whose image
        sizes may differ. It uses `no_grad` and not inference mode, because a CUDA graph captured in
        inference mode can prevent the caller from capturing its own.
        """
        return self._run(groups, self.uses_tf32)

    def _tf32_is_close(self) -> bool:
        """Run the probe in both arithmetics, on this device and with these weights."""
        images = [devices.to_device(probe.images(), self._device)]
        self.probe_error = probe.error(self._run(images, True), self._run(images, False))
        if is_close := self.probe_error <= probe.MAX_ERROR:
            log.debug("TF32 moves the probe's features by %.1e, and is used", self.probe_error)
        else:
            log.warning(
                "TF32 moves the features of protocol %s by %.1e here, past the limit of %.0e. "
                "Using float32, which is slower.",
                *(self._protocol.name, self.probe_error, probe.MAX_ERROR),
            )
        return is_close

    def _run(self, groups: Sequence[torch.Tensor], in_tf32: bool) -> dict[str, torch.Tensor]:
        arithmetic = (tf32 if in_tf32 else full_precision)(self._device)
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False), arithmetic:
            resized = [resize(each, self._protocol.resize, self._protocol.size) for each in groups]
            images = resized[0] if len(resized) == 1 else torch.cat(resized)
            images = images.sub_(self._mean).div_(self._std)
            named = self._network(images.to(self._dtype, memory_format=torch.channels_last))
        if named["features"].ndim != 2 or len(named["features"]) != len(images):
            raise BadInput(
                f"The network of protocol {self._protocol.name!r} returned shape "
                f"{tuple(named['features'].shape)}. It must return one row for each image."
            )
        return {name: output.float() for name, output in named.items()}


def _as_dict(network: Callable[[torch.Tensor], torch.Tensor | dict[str, torch.Tensor]]) -> Network:
    """Wrap a network so that a bare tensor is returned as `{"features": tensor}`."""

    def forward(images: torch.Tensor) -> dict[str, torch.Tensor]:
        outputs = network(images)
        return outputs if isinstance(outputs, dict) else {"features": outputs}

    return forward
