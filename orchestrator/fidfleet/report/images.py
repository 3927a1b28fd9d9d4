"""Draws everything that a report shows, from a job's stored outputs."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from fidfleet.metrics.builtin.copies import COPIES, search
from fidfleet.metrics.builtin.fid import sample_influence
from fidfleet.metrics.metric import MetricInputs
from fidfleet.report.figures import draw_figures
from fidfleet.report.pages import as_base64
from fidfleet_storage.records.job import Job
from fidfleet_storage.records.report import ReportImages
from fidfleet_storage.records.sets import Output
from fidfleet_workers.generators import streams

DEFAULT_FEATURES = (2, 4, 5)
_COLUMNS, _SHOWN = 8, 32


def make_report_images(
    job: Job, inputs: MetricInputs, features: Sequence[int] = DEFAULT_FEATURES
) -> ReportImages:
    """Draw a job's plots and thumbnail grids. `features` are the indices for the pair plot."""
    figures, left_out = draw_figures(inputs, features)
    pictures = {name: as_base64(figure) for name, figure in figures.items()}
    if Output("thumbnails") not in job.sample_outputs:
        reason = "The job kept no thumbnails: it had --no-thumbnails, or ran on several ranks."
        left_out |= dict.fromkeys(("samples", "worst", "copies"), reason)
        return ReportImages(pictures, left_out)

    thumbnails, summary = inputs.samples.rows("thumbnails"), None
    copied = np.zeros(len(thumbnails), bool)
    if Output("thumbnails") not in job.reference_outputs:
        left_out["copies"] = "The reference is stored statistics, with no images to search."
    elif not COPIES.takes(max(job.samples.count, job.reference.count)):
        left_out["copies"] = "The sets are too large to search."
    else:
        found = search(inputs)
        copied, shown = found.copied, np.flatnonzero(found.copied)[: _SHOWN // 2]
        summary = (
            f"{copied.mean():.2%} of the samples are near-copies of the {job.reference.count:,} "
            f"reference images searched, and {found.duplicated.mean():.2%} of another sample."
        )
        if len(shown):
            originals = inputs.reference.rows("thumbnails")[found.original[shown]]
            pictures["copies"] = _grid(np.dstack([thumbnails[shown], originals]), _COLUMNS // 2)
    orders = {
        "samples": streams.shuffle(0, len(copied)),
        "worst": np.argsort(-sample_influence(inputs)),
    }
    for name, order in orders.items():
        if copied.all():
            left_out[name] = "Every sample is a near-copy of a reference image."
        else:
            pictures[name] = _grid(thumbnails[order[~copied[order]][:_SHOWN]], _COLUMNS)
    return ReportImages(pictures, left_out, summary)


def _grid(tiles: np.ndarray, columns: int) -> str:
    height, width = tiles.shape[1] + 2, tiles.shape[2] + 2
    sheet = Image.new("RGB", (columns * width, -(-len(tiles) // columns) * height), "white")
    for index, tile in enumerate(tiles):
        row, column = divmod(index, columns)
        sheet.paste(Image.fromarray(tile), (column * width + 1, row * height + 1))
    sheet.save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()
