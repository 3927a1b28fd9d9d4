"""`fidfleet.sweep`."""

from typing import Any

from fidfleet.config.options import check_keywords, with_keywords
from fidfleet.config.sweeps import SWEEP
from fidfleet.plan.file_sources import is_live
from fidfleet.sweeps.result import Sweep
from fidfleet.sweeps.sweeping import run_sweep
from fidfleet_storage.errors import BadInput


@with_keywords(SWEEP)
def sweep(**options: Any) -> Sweep:
    """Find the checkpoint and options with the lowest FID at `n` samples, from as few as possible.

    The keywords are the options of `fidfleet sweep`. `checkpoint` is a path, a pattern or a list of
    them, and `grid` is a dict such as `{"guidance": [1, 1.5, 2]}`. The result has the `best` cell
    and all the `cells`. A cell that fails is listed as failed; if all do, the error is raised.
    """
    check_keywords(options, SWEEP)
    if callable(options.get("generator")) or is_live(options.get("reference")):
        raise BadInput(
            'A sweep loads its own models and images. Give generator="MODULE:FUNCTION", and the '
            "reference as a name, a path or an array."
        )
    return run_sweep(SWEEP.parse(options, str))
