"""Checks a diffusers request at planning time, without importing torch or diffusers."""

from collections.abc import Mapping
from typing import Any

from fidfleet_workers.generators.diffusion.corrections import correction
from fidfleet_workers.generators.diffusion.file_kinds import should_copy
from fidfleet_workers.generators.diffusion.folders import Folder, LocalFolder
from fidfleet_workers.generators.diffusion.load_plan import make_load_plan
from fidfleet_workers.generators.diffusion.options import check_options

__all__ = ["Folder", "LocalFolder", "check_options", "check_request", "correction", "should_copy"]


def check_request(
    checkpoint: Folder, assets: Mapping[str, Folder], options: Mapping[str, Any]
) -> None:
    """Raise BadInput for any problem that can be found without opening the weights.

    `assets` and `options` hold the request's `--asset` and `--option` values by name.
    """
    check_options(options)
    make_load_plan(checkpoint, assets, options)
