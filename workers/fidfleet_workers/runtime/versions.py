"""The versions of the packages that a shard was computed with."""

import platform
import sys

from fidfleet_storage import VERSION

GENERATOR_PACKAGES = ("diffusers", "transformers", "peft")
"""Packages whose version can change the samples that the same weights produce."""


def versions_in_use(with_generator: bool) -> dict[str, str]:
    """Return the versions of fidfleet, Python and the imported packages that affect a score.

    `with_generator` adds `GENERATOR_PACKAGES`, for a shard whose images come from a generator.
    """
    modules = {"torch": "torch", "numpy": "numpy", "pillow": "PIL"}
    modules |= {name: name for name in GENERATOR_PACKAGES if with_generator}
    found = {name: getattr(sys.modules.get(m), "__version__", None) for name, m in modules.items()}
    ours = {"fidfleet": VERSION, "python": platform.python_version()}
    return ours | {name: str(version) for name, version in found.items() if version}
