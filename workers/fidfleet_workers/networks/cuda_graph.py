"""Replays a network as a CUDA graph."""

from collections.abc import Callable

import torch

_Forward = Callable[[torch.Tensor], dict[str, torch.Tensor]]


class CudaGraphNetwork:
    """Wraps a network so that each call replays a captured CUDA graph.

    One graph launch replaces hundreds of kernel launches, each of which would wait for the decoding
    threads to release the GIL.

    The graph is captured for the largest batch so far, and a smaller batch fills its first rows. So
    the network must process each row independently, and must never synchronise with the device.
    """

    def __init__(self, network: _Forward) -> None:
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
