"""Writes a sweep as a page or as CSV."""

from pathlib import Path

from fidfleet.sweeps.result import Sweep
from fidfleet.sweeps.tables import csv_table
from fidfleet_storage.backends.atomic import atomic_write
from fidfleet_storage.errors import BadInput


def check_destination(path: Path) -> None:
    """Refuse a path that `write_sweep` could not write, before hours of sampling."""
    if path.suffix.lower() not in (".html", ".csv"):
        raise BadInput(f"--out {path} must end in .html or .csv.")
    if not path.parent.is_dir():
        raise BadInput(f"--out {path} is in a folder that does not exist. Create it.")


def write_sweep(sweep: Sweep, path: Path) -> None:
    """Write a page or a table, as the path's ending says."""
    from fidfleet.sweeps.page import page  # matplotlib is slow to import

    text = csv_table(sweep) if path.suffix.lower() == ".csv" else page(sweep)
    with atomic_write(path) as temporary:
        temporary.write_bytes(text.encode())
