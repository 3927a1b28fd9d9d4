"""The machine and the process: CPUs, devices, torch settings, logs and versions."""
