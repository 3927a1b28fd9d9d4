"""Renders self-contained HTML pages, with users' text escaped."""

import base64
import io
from collections.abc import Mapping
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
