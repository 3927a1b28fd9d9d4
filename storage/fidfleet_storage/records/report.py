"""The pictures of a job's report."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReportImages:
    """The image grids of a job's report.

    Only the grid "copies" shows reference images. The others leave near-copies of them out.

    Attributes:
        pictures: By name, each grid as a PNG file in base64.
        left_out: By name, why a grid was not drawn.
        copies: What the search for copies found.
    """

    pictures: dict[str, str]
    left_out: dict[str, str]
    copies: str | None = None
