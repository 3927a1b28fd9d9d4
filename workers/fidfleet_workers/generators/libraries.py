"""Tells installed libraries, which are no part of a job's identity, from the user's own code."""

import site
import sysconfig
from functools import lru_cache
from importlib.metadata import distributions
from pathlib import Path


def is_library(path: Path) -> bool:
    # First, because after each shard this is asked of every module that a generator has imported.
    if not {"site-packages", "dist-packages"}.isdisjoint(path.parts):
        return True
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    if any(path.is_relative_to(folder) for folder in folders):
        return True
    return any(
        path.relative_to(folder).as_posix() in _installed_in(folder, folder.stat().st_mtime_ns)
        for folder in path.parents
        if folder.is_dir()
    )


@lru_cache(1024)
def _installed_in(folder: Path, mtime_ns: int) -> frozenset[str]:
    """The files that `pip install --target` has put in a folder, as of its time of change."""
    # Only an installed package has a RECORD. The .egg-info in a project's own folder has none.
    installed = (each for each in distributions(path=[str(folder)]) if each.read_text("RECORD"))
    return frozenset(str(file) for each in installed for file in each.files or ())
