"""A board as a static site."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from matplotlib.ticker import MaxNLocator

from fidfleet.leaderboard import tables
from fidfleet.leaderboard.board import Board, entry_id
from fidfleet.leaderboard.standings import Standing, standings
from fidfleet.report.pages import render
from fidfleet_storage.backends.atomic import atomic_write
from fidfleet_storage.backends.s3 import S3Store
from fidfleet_storage.backends.store import open_store
from fidfleet_storage.errors import BadInput, Unreadable
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.prefetch import prefetch_map
from fidfleet_storage.records.report import ReportImages
from fidfleet_storage.records.result import Result

_PLOTTED = 25
_DATA = "leaderboard.json"
_ENTRY_PAGE = re.compile(r"entries/[0-9a-f]{20}\.html")
_TYPES = {"html": "text/html", "json": "application/json", "csv": "text/csv", "md": "text/markdown"}


@dataclass(frozen=True)
class Disclosure:
    """What a site may show beyond the scores.

    Attributes:
        reference_images: Pictures that show reference images, or could show copies of them.
        sources: Paths, URLs and generator options, and the error messages that quote them.
    """

    reference_images: bool = False
    sources: bool = False


def publish(board: Board, location: str, disclosure: Disclosure) -> int:
    """Write the site to a folder or S3 URL, over any earlier version. Return the file count."""
    target = open_store(location)
    if Path(target.url).is_file():
        raise BadInput(f"{location} is a file. Give --out a folder.")
    earlier = target.keys("")
    if "index.html" in earlier and _DATA not in earlier:
        raise BadInput(f"{location} holds another site's index.html. Give --out another place.")
    written = set()
    for name, text in _files(board, disclosure):
        if isinstance(target, S3Store):
            kind = f"{_TYPES[name.rpartition('.')[2]]}; charset=utf-8"
            target.replace(name, text.encode(), kind)
        else:
            with atomic_write(Path(target.url, name), parents=True) as temporary:
                temporary.write_bytes(text.encode())
        written.add(name)
    for name in set(filter(_ENTRY_PAGE.fullmatch, earlier)) - written:
        target.delete(name)  # its entry has been withdrawn
    return len(written)


def _files(board: Board, disclosure: Disclosure) -> Iterator[tuple[str, str]]:
    rules = board.rules
    entries = [entry for entry in standings(board) if entry.state != "withdrawn"]
    for entry in entries:
        if entry.state == "unreadable":  # the ranks of the others would shift without it
            raise Unreadable(f"Nothing was published, because of {entry.name}. {entry.message}")
    if not disclosure.sources:
        entries = [replace(e, source=None, message=e.message if e.flags else None) for e in entries]
    scored = [entry for entry in entries if entry.state == "scored"]
    reports = prefetch_map(lambda entry: _report(board, entry, disclosure), scored, 4)
    yield from zip(map(_page, scored), reports, strict=True)

    facts = {"name": rules.name, "rules": tables.describe_rules(rules), "protocol": rules.protocol}
    yield _DATA, json.dumps(facts | {"entries": entries}, default=asdict, indent=1)
    yield "leaderboard.csv", tables.csv_table(rules, entries)
    yield "leaderboard.md", tables.markdown_table(rules, entries)
    header, *rows = tables.display_rows(rules, entries)
    values = {
        "rules": rules,
        "summary": facts["rules"],
        "header": header,
        "rows": [(e, _page(e), cells) for e, cells in zip(entries, rows, strict=True)],
        "metrics": ["fid", "fid", *tables.other_metrics(rules)],
        "plot": _plot([entry for entry in entries if entry.rank][:_PLOTTED]),
    }
    yield "index.html", render("board.html", values)


def _page(entry: Standing) -> str:
    return f"entries/{entry_id(entry.name)}.html"


def _report(board: Board, entry: Standing, disclosure: Disclosure) -> str:
    assert entry.job
    result = documents.read(board.store, keys.result(entry.job), Result)
    lost = ReportImages({}, {"samples": "Its pictures are no longer in the store."})
    images = documents.find(board.store, keys.report_images(entry.job), ReportImages) or lost
    if not disclosure.reference_images:
        # Where many samples are known copies, the rest may be copies that were not recognised.
        private = {"copies", *(("samples", "worst") if entry.flags else ())} & {*images.pictures}
        public = {name: data for name, data in images.pictures.items() if name not in private}
        reasons = dict.fromkeys(private, "It could show reference images.")
        images = replace(images, pictures=public, left_out=images.left_out | reasons)
    samples, reference = replace(result.samples, label=entry.name), result.reference
    if not disclosure.sources:
        generator = samples.generator and replace(samples.generator, options={})
        samples = replace(samples, generator=generator)
        reference = replace(reference, label="the reference")
    notes = (*filter(None, [entry.message]), *result.notes)
    shown = replace(result, samples=samples, reference=reference, notes=notes)
    return render("report.html", {"result": shown, "images": images, "back": "../index.html"})


def _plot(entries: Sequence[Standing]) -> dict[str, object] | None:
    """Lay out the FID intervals and axis ticks, as percentages of the axis."""
    if not entries:
        return None
    fids = [entry.metrics["fid"] for entry in entries]
    spans = [(fid.interval[0], fid.value, fid.interval[1]) for fid in fids if fid.interval]
    ticks = MaxNLocator(4).tick_values(min(s[0] for s in spans), max(s[2] for s in spans))

    def percent(value: float) -> float:
        return round(float(100 * (value - ticks[0]) / (ticks[-1] - ticks[0])), 2)

    bars = [(e.name, *map(percent, span)) for e, span in zip(entries, spans, strict=True)]
    return {"bars": bars, "ticks": [(percent(tick), f"{tick:g}") for tick in ticks]}
