"""Lays out a list of jobs for a terminal, a spreadsheet or a paper.

Scores compare only under one protocol, reference and sample count, so every layout shows all three.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

from fidfleet.metrics.registry import format_of
from fidfleet.report import tables
from fidfleet.results.listing import ListedJob, ListedSet
from fidfleet.results.options import differing
from fidfleet_storage.records.labels import pairs_text, time_text, value_text
from fidfleet_storage.records.protocol import PinnedProtocol
from fidfleet_storage.records.result import MetricValue, all_scores

_KINDS = {"score": "", "board": "a board's entry", "reference": "reference against itself"}
_FIGURE_ENDINGS = ("", "_stderr", "_low", "_high")
_ROUNDING_ERROR = 1e-5  # a set's score against itself is below this


@dataclass(frozen=True)
class _Column:
    heading: str
    cells: list[str]
    is_number: bool = False


def screen_table(jobs: Sequence[ListedJob]) -> tuple[list[list[str]], list[str]]:
    """Return a header and rows for a terminal, and lines for what is the same in every row."""
    readable = [job for job in jobs if job.protocol]
    shared = {c.heading: c.cells[0] for c in _conditions(readable) if len(set(c.cells)) == 1}
    columns = [
        _Column("Job", [job.job for job in jobs]),
        _Column("Time", [time_text(job.time) for job in jobs]),
        _Column("State", [job.state for job in jobs]),
        _Column("Name", [job.name or "" for job in jobs]),
        _Column("Tags", [pairs_text(job.tags) for job in jobs]),
        *_metric_columns(jobs),
        *_sample_columns(jobs),
        *(column for column in _conditions(jobs) if column.heading not in shared),
        _Column("Remark", [_remark(job) for job in jobs]),
    ]
    generated = [job.options for job in readable if "seed" in job.options]
    lines = [f"{heading}: {text}" for heading, text in shared.items()]
    if same := _shared_options(generated):
        lines.append(f"Options of every generator: {pairs_text(same)}")
    return _rows(_filled(columns)), lines


def csv_table(jobs: Sequence[ListedJob]) -> str:
    """Format the jobs as CSV, with numbers at full precision, and a column for each tag."""
    records = [_csv_record(job) for job in jobs]
    found = dict.fromkeys(name for record in records for name in record)
    figures = (name + end for name in _metric_names(jobs) for end in _FIGURE_ENDINGS)
    rest = sorted(found, key=lambda name: (name.startswith("options."), name.startswith("tags.")))
    leading = ["job", "name", "time", "state", *(name for name in figures if name in found)]
    header = dict.fromkeys([*leading, *rest])
    return tables.as_csv([header, *([record.get(name) for name in header] for record in records)])


def markdown_table(jobs: Sequence[ListedJob]) -> str:
    """Format the jobs as a Markdown table for a paper or a README."""
    columns = _paper_columns(jobs, tables.markdown_text, lambda figures: figures)
    return tables.as_markdown(_rows(columns), [column.is_number for column in columns])


def latex_table(jobs: Sequence[ListedJob]) -> str:
    """Format the jobs as a LaTeX `tabular` for a paper."""

    def figures(text: str) -> str:
        return tables.latex_text(text).replace("-", "$-$").replace("±", r"$\pm$")

    columns = _paper_columns(jobs, tables.latex_text, figures)
    return tables.as_latex(_rows(columns), [column.is_number for column in columns])


def _paper_columns(
    jobs: Sequence[ListedJob], as_text: Callable[[str], str], as_figures: Callable[[str], str]
) -> list[_Column]:
    """The columns of a table for a paper, escaped by `as_text`, or for numbers by `as_figures`."""
    columns = [
        _Column("Name", [job.name or "" for job in jobs]),
        *(
            _Column(key, [value_text(job.tags.get(key, "")) for job in jobs])
            for key in dict.fromkeys(key for job in jobs for key in job.tags)
        ),
        *_sample_columns(jobs),
        *_metric_columns(jobs),
        *_conditions(jobs),
        _Column("State", ["" if job.state == "done" else job.state for job in jobs]),
        _Column("Job", [job.job for job in jobs]),
    ]
    return [
        _Column(
            as_text(each.heading),
            [(as_figures if each.is_number else as_text)(cell) for cell in each.cells],
            each.is_number,
        )
        for each in _filled(columns) or columns
    ]


def _filled(columns: Iterable[_Column]) -> list[_Column]:
    return [column for column in columns if any(column.cells)]


def _rows(columns: Sequence[_Column]) -> list[list[str]]:
    return [list(row) for row in zip(*([c.heading, *c.cells] for c in columns), strict=True)]


def _scores(job: ListedJob) -> dict[str, MetricValue]:
    return all_scores(job.metrics, job.other_protocols)


def _metric_names(jobs: Sequence[ListedJob]) -> list[str]:
    names = {name for job in jobs for name in _scores(job)}
    return sorted(names, key=lambda name: (name.rpartition("/")[0], name != "fid", name))


def _metric_columns(jobs: Sequence[ListedJob]) -> list[_Column]:
    """A column for each metric, in which every number has the same digits after the point."""
    scores, columns = [_scores(job) for job in jobs], []
    for name in _metric_names(jobs):
        found = [each[name] for each in scores if name in each]
        protocol, slash, metric = name.rpartition("/")
        spec = format_of(metric) or _even_format([score.value for score in found])
        heading = protocol + slash + ("FID" if metric == "fid" else metric)
        heading += " [95% interval]" if any(score.interval for score in found) else ""
        cells = [_figures(each[name], spec) if name in each else "" for each in scores]
        columns.append(_Column(heading, cells, is_number=True))
    return columns


def _even_format(values: Sequence[float]) -> str:
    """A format that gives the smallest value three significant digits, with 2 to 5 decimals."""
    smallest = min((abs(v) for v in values if _ROUNDING_ERROR < abs(v) < math.inf), default=1)
    return f"z.{min(max(2 - math.floor(math.log10(smallest)), 2), 5)}f"


def _figures(score: MetricValue, spec: str) -> str:
    if score.interval:
        return f"{score.value:{spec}} [{score.interval[0]:{spec}}, {score.interval[1]:{spec}}]"
    if "deviation" in score.details:
        return f"{score.value:{spec}} ± {score.details['deviation']:{spec}}"
    return format(score.value, spec)


def _sample_columns(jobs: Sequence[ListedJob]) -> list[_Column]:
    """Where each job's samples came from, and the options that tell the jobs apart."""
    # A generator is compared with generators, or all its defaults would differ from a folder's.
    shared = _shared_options([job.options for job in jobs if "seed" in job.options])
    # Different paths already tell checkpoints apart, unless a file was overwritten.
    pairs = {(job.samples.label, job.options.get("checkpoint")) for job in jobs if job.samples}
    hidden = {"checkpoint"} if len(dict(pairs)) == len(pairs) else set()
    options = [
        {k: v for k, v in job.options.items() if k not in hidden and shared.get(k) != v}
        for job in jobs
    ]
    return [
        _Column("Samples", [job.samples.label if job.samples else "" for job in jobs]),
        _Column("Options", [pairs_text(each) for each in options]),
    ]


def _shared_options(options: Sequence[dict[str, str]]) -> dict[str, str]:
    others = differing(options)
    return {key: text for each in options[:1] for key, text in each.items() if key not in others}


def _conditions(jobs: Sequence[ListedJob]) -> list[_Column]:
    """The sample count, the reference and the protocol, which decide what compares with what."""
    counts = [f"{job.samples.count:,}" if job.samples and job.samples.count else "" for job in jobs]
    references = [(_set_text(j.reference), j.reference.id) if j.reference else None for j in jobs]
    protocols = [(_protocol_text(j.protocol), j.protocol.id) if j.protocol else None for j in jobs]
    return [
        _Column("Sample count", counts, is_number=True),
        _Column("Reference", _unambiguous(references)),
        _Column("Protocol", _unambiguous(protocols)),
    ]


def _unambiguous(described: Sequence[tuple[str, str] | None]) -> list[str]:
    """Given pairs of a text and an id, add the id wherever one text stands for several things."""
    ids = defaultdict(set)
    for text, id_ in filter(None, described):
        ids[text].add(id_)
    pairs = (each or ("", "") for each in described)
    return [f"{text}, id {id_[:8]}" if len(ids[text]) > 1 else text for text, id_ in pairs]


def _set_text(images: ListedSet) -> str:
    return f"{images.label} ({'statistics' if images.count is None else f'{images.count:,}'})"


def _protocol_text(protocol: PinnedProtocol) -> str:
    is_usual = protocol.standard_weights and protocol.precision != "float16"
    return protocol.name if is_usual else str(protocol)


def _remark(job: ListedJob) -> str:
    also = (f"also {label}" for label in job.other_labels)
    return "; ".join(filter(None, [_KINDS[job.kind], *also]))


def _csv_record(job: ListedJob) -> dict[str, object]:
    time = datetime.fromtimestamp(job.time).astimezone().isoformat(timespec="seconds")
    record: dict[str, object] = {"job": job.job, "name": job.name, "time": time, "state": job.state}
    for name, score in _scores(job).items():
        record |= score.flat_dict(name)
    for role, images in (("samples", job.samples), ("reference", job.reference)):
        if images:
            record |= {role: images.label, f"{role}_count": images.count, f"{role}_id": images.id}
    if job.protocol:
        record |= {"protocol": _protocol_text(job.protocol), "protocol_id": job.protocol.id}
        record["precision"] = job.protocol.precision
    record |= {"kind": job.kind, "message": job.message}
    record["other_labels"] = "; ".join(map(str, job.other_labels))
    record |= {f"tags.{key}": value for key, value in job.tags.items()}
    return record | {f"options.{key}": text for key, text in job.options.items()}
