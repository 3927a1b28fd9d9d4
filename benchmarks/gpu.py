"""`fidfleet gpu-check` for a bare checkout, with nothing installed and no network.

    python benchmarks/gpu.py [--device DEVICE] [--protocol NAME --weights FILE] [--count N]

It needs torch, torchvision, SciPy, h5py, Pillow, safetensors, filelock and threadpoolctl. Without
imagecodecs, PNG files are decoded more slowly. Without --weights, Inception's are random.
"""

import argparse
import sys
from pathlib import Path

import harness  # noqa: F401

from fidfleet.admin.gpu_check.check import check_device, device_to_check
from fidfleet_storage.errors import FidfleetError

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--protocol", default="tensorflow")
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--count", type=int)
    given = parser.parse_args()
    seeded = given.protocol == "tensorflow" and not given.weights
    try:
        device = device_to_check(given.device)
        print(report := check_device(device, given.protocol, given.weights, seeded, given.count))
    except FidfleetError as error:
        sys.exit(f"Error: {error}")
    sys.exit(not report.ok)
