"""Renders self-contained HTML pages and CSV tables, with users' text escaped."""

import base64
import csv
import io
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import jinja2

from fidfleet.metrics.registry import format_of
from fidfleet_storage import VERSION

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("fidfleet.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(template: str, values: Mapping[str, object]) -> str:
    """Fill in the file called `template` in `templates/` with `values`."""
    return _TEMPLATES.get_template(template).render(values, version=VERSION, format_of=format_of)


def as_base64(figure: "Figure") -> str:
    """Encode a figure as a PNG file in base64."""
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=130, metadata={"Software": None})
    return base64.b64encode(buffer.getvalue()).decode()


def as_csv(rows: Iterable[Iterable[object]]) -> str:
    """Format rows as CSV, escaping text that a spreadsheet would run as a formula."""

    def escape_formula(cell: object) -> object:
        risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if risky else cell

    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(
        map(escape_formula, row) for row in rows
    )
    return text.getvalue()
