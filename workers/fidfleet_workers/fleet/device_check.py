"""Checks that a worker's device can compute, without blocking its parent process."""

import logging
import math
import subprocess
import sys
import tempfile
import time
from typing import IO

log = logging.getLogger(__name__)

_REPEAT_SECONDS = 30
_SCRIPT = """
import sys
from fidfleet_storage.errors import WorkerUnusable
from fidfleet_workers.runtime.devices import open_device
try:
    open_device(sys.argv[1])
except WorkerUnusable as error:
    sys.exit(str(error))
"""


class DeviceCheck:
    """Runs in a subprocess, because the parent forks, and neither CUDA nor threads survive that.

    Attributes:
        has_verdict: Whether any check has ended. A CPU needs none.
        fault: What the last one found wrong.
    """

    def __init__(self, device: str) -> None:
        self._device, self._ended_at = device, -math.inf
        self._running: tuple[subprocess.Popen[bytes], IO[bytes]] | None = None
        self.has_verdict = device == "cpu"
        self.fault: str | None = None

    def repeat(self) -> None:
        """Start another check, unless one is running or has just ended."""
        if not self._running and time.monotonic() - self._ended_at > _REPEAT_SECONDS:
            errors = tempfile.TemporaryFile()  # noqa: SIM115  (`poll` closes it)
            command = [sys.executable, "-P", "-c", _SCRIPT, self._device]
            self._running = subprocess.Popen(command, stderr=errors), errors

    def poll(self) -> None:
        """Start the first check, or take the verdict of one that has ended."""
        if not self.has_verdict:
            self.repeat()
        if not self._running or (status := self._running[0].poll()) is None:
            return
        with self._running[1] as errors:
            errors.seek(0)
            said = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        self.fault = (said or f"Checking the device {self._device} crashed.") if status else None
        self._running, self._ended_at, self.has_verdict = None, time.monotonic(), True
        if self.fault:
            log.error("Set aside: %s", self.fault)
