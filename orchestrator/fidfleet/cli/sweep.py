"""fidfleet sweep."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

from fidfleet.cli import options as o
from fidfleet.cli.output import print_json, print_paragraph, print_rows
from fidfleet.config.sweeps import SWEEP, SweepSpec


def sweep(spec: Annotated[SweepSpec, SWEEP], as_json: o.Json = False) -> None:
    """Find the best checkpoint and options, from as few samples as possible.

    Every combination starts on a few samples, and is dropped once its forecast shows it to be
    worse. The winner is scored on all -n. Run the command again to resume it, or with more values
    to widen it.

    Examples:
      fidfleet sweep --generator dcgan --checkpoint 'run/*.pt' -n 50000 --reference real/
      fidfleet sweep --generator mine:load --grid cfg=1,2,3 -n 50000 --reference real/ --out s.html
    """
    from fidfleet.sweeps import tables
    from fidfleet.sweeps.sweeping import run_sweep

    with redirect_stdout(sys.stderr):  # keeps a generator's own prints out of the result
        found = run_sweep(spec)
    if as_json:
        print_json(found)
    else:
        print_rows(tables.display_rows(found))
        print()
        print_rows(tables.summary_rows(found))
        for text in (*tables.messages(found), *(f"Note: {note}" for note in found.notes)):
            print_paragraph(text)
    for path in spec.search.out:
        print(f"Wrote {path}", file=sys.stderr)
