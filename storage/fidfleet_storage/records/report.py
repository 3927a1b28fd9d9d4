"""The pictures of a job's report."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReportImages:
    """Only "copies" shows reference images. The other grids leave near-copies of them out."""

    pictures: dict[str, str]  # by name, PNG files in base64
    left_out: dict[str, str]  # by name, why there is no such picture
    copies: str | None = None  # what the search for copies found
