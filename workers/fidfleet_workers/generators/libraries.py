"""Distinguishes installed libraries, which are not hashed into a job's id, from user code."""

import site
import sysconfig
from functools import lru_cache
from importlib.metadata import distributions
from pathlib import Path


def is_library(path: Path) -> bool:
    """Check whether a file belongs to the standard library or to an installed package.

    The cheapest test comes first, because this runs after each shard for every module that the
    generator has imported.
    """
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
    """List the files that `pip install --target` has put in a folder.

    `mtime_ns` is the folder's modification time, which serves only to invalidate the cache.
    """
    # Only an installed package has a RECORD. The .egg-info in a project's own folder has none.
    installed = (each for each in distributions(path=[str(folder)]) if each.read_text("RECORD"))
    return frozenset(str(file) for each in installed for file in each.files or ())
