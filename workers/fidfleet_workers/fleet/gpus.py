"""One worker process for each GPU."""

import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence

log = logging.getLogger(__name__)

_RESTART_SECONDS = 5


def visible_gpus() -> list[str]:
    """Return, for each GPU, the value of CUDA_VISIBLE_DEVICES that selects it alone."""
    # Count them in a subprocess, because this process will fork and CUDA does not survive that.
    command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    count = int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()[-1])
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    return names.split(",")[:count] if names else [str(index) for index in range(count)]


def supervise(command: Sequence[str], gpus: Sequence[str], cpus: int) -> int:
    """Run `command` once for each GPU, restarting any that dies, until all have ended cleanly.

    The processes share `cpus` threads equally. SIGTERM or Ctrl-C stops them all. Returns 0.
    """

    def start(gpu: str) -> subprocess.Popen[bytes]:
        variables = {"CUDA_VISIBLE_DEVICES": gpu, "OMP_NUM_THREADS": str(max(1, cpus // len(gpus)))}
        return subprocess.Popen(command, env=os.environ | variables)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    running: dict[str, subprocess.Popen[bytes]] = {}
    try:
        for gpu in gpus:
            running[gpu] = start(gpu)
        while running:
            time.sleep(0.2)
            for gpu, process in list(running.items()):
                if process.poll() == 0:
                    del running[gpu]
                elif process.returncode is not None:
                    log.error("The worker on GPU %s ended with %d", gpu, process.returncode)
                    time.sleep(_RESTART_SECONDS)
                    running[gpu] = start(gpu)
    except KeyboardInterrupt:
        for process in running.values():
            process.terminate()
        for process in running.values():
            process.wait()
    return 0
