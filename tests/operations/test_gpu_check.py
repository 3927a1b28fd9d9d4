"""`fidfleet gpu-check`, on a CPU and with a stand-in network."""

import subprocess
import sys

import torch

from fidfleet_workers.networks.extractor import Extractor
from guides import ROOT
from simulated_tf32 import simulated_tf32


def test_the_gpu_check_reports_each_precision(shown, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with simulated_tf32():
        report = shown("gpu-check --device cpu --count 100")
    exact, auto = report["timings"]
    assert (report["ok"], exact["used_tf32"], exact["error"], auto["used_tf32"]) == (1, 0, 0, 1)
    assert 1e-5 < auto["error"] < 1e-3
    assert auto["moved_by"] == auto["fid"] - exact["fid"] != 0


def test_the_gpu_check_fails_a_device_that_computes_wrongly(command, monkeypatch):
    run, loaded = Extractor._run, {}

    def drifting(self, groups, in_tf32):
        drift = 1.02 ** loaded.setdefault(self, len(loaded))
        return {"features": run(self, groups, in_tf32)["features"] * drift}

    monkeypatch.setattr(Extractor, "_run", drifting)
    done = command("gpu-check", "--device", "cpu", "--count", "9")
    assert (done.returncode, "FAILED  Features, float32" in done.stdout) == (1, True)
    monkeypatch.delenv("FIDFLEET_DEVICE")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert "This machine has no GPU" in command("gpu-check").stderr


def test_the_gpu_check_runs_in_a_bare_checkout():
    absent = "boto3 celery imagecodecs platformdirs pydantic redis rich structlog tenacity typer"
    script = ROOT / "benchmarks/gpu.py"
    code = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({absent.split()}));"
        f"sys.path.insert(0, {str(script.parent)!r});"
        f"runpy.run_path({str(script)!r}, run_name='__main__')"
    )
    options = "--device", "cpu", "--protocol", "tiny", "--count", "9"
    done = subprocess.run([sys.executable, "-c", code, *options], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("\nok ")) == (0, 6), done.stderr
