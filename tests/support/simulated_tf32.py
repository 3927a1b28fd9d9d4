"""Makes a CPU round as a GPU's tensor cores do, wherever torch's settings ask for TF32.

The settings belong to the whole process, so the network must run in one thread: OMP_NUM_THREADS=1.
"""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

import torch
from torch.nn import functional

from fidfleet_workers.networks.convolution import Convolution
from fidfleet_workers.runtime import devices


def rounded(tensor, bits=10):
    """Round float32 to the nearest value with so many bits of mantissa."""
    step = 1 << (23 - bits)
    return (tensor.view(torch.int32) + step // 2).bitwise_and_(-step).view(torch.float32)


@contextmanager
def simulated_tf32(bits=10):
    """Fewer `bits` stand for a device, or weights, for which TF32 is not good enough."""
    mkldnn, convolve, prepare = (
        torch.backends.mkldnn,
        Convolution.__call__,
        Convolution.__post_init__,
    )

    def rounding(function, level):
        def call(x, weight, *rest, **options):
            if level.fp32_precision == "tf32" and x.dtype == torch.float32:
                x, weight = rounded(x, bits), rounded(weight, bits)
            return function(x, weight, *rest, **options)

        return call

    def with_rounded_twin(self):
        prepare(self)
        with mock.patch.object(Convolution, "__post_init__", prepare):
            self.twin = replace(self, weight=rounded(self.weight, bits))

    def convolution(self, x):
        if mkldnn.conv.fp32_precision != "tf32":
            return convolve(self, x)
        mkldnn.conv.fp32_precision = mkldnn.matmul.fp32_precision = "ieee"  # for Winograd's sums
        try:
            return convolve(self.twin, rounded(x, bits))
        finally:
            mkldnn.conv.fp32_precision = mkldnn.matmul.fp32_precision = "none"

    patches = (
        (devices, "has_tf32", lambda device: True),
        (Convolution, "__post_init__", with_rounded_twin),
        (Convolution, "__call__", convolution),
        (functional, "conv2d", rounding(functional.conv2d, mkldnn.conv)),
        (functional, "linear", rounding(functional.linear, mkldnn.matmul)),
        (torch.Tensor, "__matmul__", rounding(torch.Tensor.__matmul__, mkldnn.matmul)),
    )
    with ExitStack() as stack:
        for owner, name, value in patches:
            stack.enter_context(mock.patch.object(owner, name, value))
        yield
