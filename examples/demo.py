"""`make demo`: trains a small generator, and scores an early and a late checkpoint of it."""

import re
import subprocess
import sys
from pathlib import Path

import digits


def fidfleet(arguments: str) -> str:
    print(f"\n$ fidfleet {arguments}", flush=True)
    command = [sys.executable, "-m", "fidfleet", *arguments.split()]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    print(done.stdout, end="", flush=True)
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout


def score(checkpoint: str) -> str:
    """Returns the job's id."""
    shown = fidfleet(
        f"score --generator dcgan --checkpoint .demo/{checkpoint} -n 512 "
        "--reference .demo/digits.npy --reference-count 512 "
        "--protocol torchvision --store .demo/store"
    )
    return re.findall(r"^job +(\w+)", shown, re.MULTILINE)[0]


digits.prepare(Path(".demo"))
early, late = score("early.pt"), score("late.pt")
fidfleet(f"compare {early} {late} --store .demo/store")
fidfleet(f"report {late} --out .demo/report.html --store .demo/store")
