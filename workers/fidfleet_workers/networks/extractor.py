"""The feature extractor: a protocol's resize, normalisation and network, loaded on a device."""

import pkgutil
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from fidfleet_storage.errors import BadInput, FidfleetError, WorkerUnusable, describe
from fidfleet_workers.networks.protocols import Protocol
from fidfleet_workers.networks.resize import resize

State = dict[str, torch.Tensor]
Network = Callable[[torch.Tensor], dict[str, torch.Tensor]]


class Extractor:
    """Computes the features of 8-bit images as a protocol specifies."""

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
            precision: The name of a torch dtype. Any but "float32" needs a CUDA device.
            cuda_graphs: Whether to run the network as a CUDA graph, if the device is CUDA.
        """
        if precision != "float32" and device.type != "cuda":
            raise WorkerUnusable(
                f"--precision {precision} needs a GPU. Leave it out to run on {device}."
            )
        self._protocol, self._device = protocol, device
        self._dtype: torch.dtype = getattr(torch, precision)
        self._mean, self._std = (
            torch.tensor(values, dtype=torch.float32, device=device)[:, None, None]
            for values in (protocol.mean, protocol.std)
        )
        try:
            load = pkgutil.resolve_name(protocol.network)
            network = _as_dict(load(weights, device, self._dtype))
            use_graph = cuda_graphs and device.type == "cuda"
            self._network = _CudaGraphNetwork(network) if use_graph else network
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
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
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


class _CudaGraphNetwork:
    """Wraps a network so that each call replays a captured CUDA graph.

    One graph launch replaces hundreds of kernel launches, each of which would wait for the decoding
    threads to release the GIL.

    The graph is captured for the largest batch so far, and a smaller batch fills its first rows. So
    the network must process each row independently, and must never synchronise with the device.
    """

    def __init__(self, network: Network) -> None:
        self._network = network
        self._graph: torch.cuda.CUDAGraph | None = None
        self._input = torch.empty(0)
        self._outputs: dict[str, torch.Tensor] = {}

    def __call__(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        if self._graph is None or len(images) > len(self._input):
            self._graph = self._capture(images)
        self._input[: len(images)] = images
        self._graph.replay()
        return {name: output[: len(images)].clone() for name, output in self._outputs.items()}

    def _capture(self, images: torch.Tensor) -> torch.cuda.CUDAGraph:
        self._graph, self._outputs, self._input = None, {}, images.clone()
        self._network(self._input)  # cuDNN must choose its kernels before the capture
        graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream(images.device)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            self._outputs = self._network(self._input)
        return graph
