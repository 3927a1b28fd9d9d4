"""Prints the lowest version of each library that pyproject.toml allows, as pip's constraints."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for_users = (each for name in extras.keys() - {"dev", "demo"} for each in extras[name])
for requirement in sorted([*project["dependencies"], *for_users]):
    name, lowest = requirement.split(">=")  # each must state one
    print(f"{name}=={lowest}")
