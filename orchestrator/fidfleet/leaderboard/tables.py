"""Formats a board as text, CSV and Markdown. Entrants' text is never treated as markup."""

from collections.abc import Sequence

from fidfleet.leaderboard.standings import Standing
from fidfleet.metrics.registry import format_of
from fidfleet.report.tables import as_csv, as_markdown, markdown_text
from fidfleet_storage.records.boards import Rules


def other_metrics(rules: Rules) -> list[str]:
    """List the metrics that get a column after FID."""
    return [name for name in rules.metrics if name not in ("fid", "duplicates")]


def describe_rules(rules: Rules) -> str:
    """Summarise a board's rules in one line."""
    facts = (
        f"{rules.n:,} samples{f' of {rules.resolution}' if rules.resolution else ''}",
        f"{rules.reference.count:,} reference images",
        f"protocol {rules.protocol}",
        f"seed {rules.seed}",
        rules.prepare and f"prepared with {rules.prepare}",
        rules.classes and f"{rules.classes} classes with {rules.labels} labels",
        rules.prompts and "fixed prompts",
    )
    return "; ".join(str(fact) for fact in facts if fact)


def remark(entry: Standing) -> str:
    """Describe an entry's flags, its state if it has no rank, or its ties."""
    if entry.flags:
        return f"flagged: {', '.join(entry.flags)}"
    if entry.rank_range is None:
        return entry.state
    first, last = entry.rank_range
    return f"tie, ranks {first} to {last}" if first < last else ""


def display_rows(rules: Rules, entries: Sequence[Standing]) -> list[list[str]]:
    """Return a header and a row for each entry, with rounded numbers."""
    names = other_metrics(rules)
    formats = {name: format_of(name) or ".4g" for name in names}
    rows = [["Rank", "Name", "Team", "FID", "95% interval", *names, "Remark"]]
    for entry in entries:
        figures = [""] * (2 + len(names))
        if (fid := entry.metrics.get("fid")) and fid.interval:
            figures = [f"{fid.value:.2f}", "{:.2f} to {:.2f}".format(*fid.interval)]
            figures += [format(entry.metrics[n].value, formats[n]) for n in names]
        rows.append([str(entry.rank or "–"), entry.name, entry.team or "", *figures, remark(entry)])
    return rows


def csv_table(rules: Rules, entries: Sequence[Standing]) -> str:
    """Format the entries as CSV, with numbers at full precision."""
    names = other_metrics(rules)
    header = ["rank", "name", "team", "link", "notes", "state", "flags", "best_rank", "worst_rank"]
    rows: list[list[object]] = [[*header, "fid", "fid_low", "fid_high", *names]]
    for entry in entries:
        about = [entry.rank, entry.name, entry.team, entry.link, entry.notes, entry.state]
        figures: list[float | None] = [None] * (3 + len(names))
        if fid := entry.metrics.get("fid"):
            figures = [fid.value, *(fid.interval or ()), *(entry.metrics[n].value for n in names)]
        rows.append([*about, " ".join(entry.flags), *(entry.rank_range or (None, None)), *figures])
    return as_csv(rows)


def markdown_table(rules: Rules, entries: Sequence[Standing]) -> str:
    """Format the board as a Markdown page, escaping names and teams."""
    header, *rows = display_rows(rules, entries)
    for row in rows:
        row[1:3] = map(markdown_text, row[1:3])
    return f"# {rules.name}\n\n{describe_rules(rules)}.\n\n{as_markdown([header, *rows])}"
