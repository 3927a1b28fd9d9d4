"""Writes tables as CSV, Markdown and LaTeX, so that users' text stays text in each."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

_LATEX = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r'\texttt{"}',
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
}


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


def markdown_text(text: str) -> str:
    """Escape users' text for a table's cell, so that none of it is read as markup or a link."""
    return re.sub(r"[!#$&*:<>@\[\\\]^_`{|}~]|(?<=www)\.", r"\\\g<0>", text, flags=re.IGNORECASE)


def as_markdown(rows: Sequence[Sequence[str]], is_number: Sequence[bool] = ()) -> str:
    """Format a header and rows, whose text is already escaped, as a Markdown table.

    `is_number` says for each column whether to align it to the right. By default none is.
    """
    header, *body = rows
    rule = ["---:" if right else "---" for right in is_number or [False] * len(header)]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *body))


def latex_text(text: str) -> str:
    """Escape users' text, so that LaTeX prints it as it is."""
    escaped = "".join(_LATEX.get(character, character) for character in text)
    # At the start of a row, [ or * would be read as part of the line break before it.
    escaped = re.sub(r"^(?=\s*[\[*])", "{}", escaped)
    return re.sub(r"([-,])(?=\1)", r"\1{}", escaped)  # doubled, these would merge into one sign


def as_latex(rows: Sequence[Sequence[str]], is_number: Sequence[bool]) -> str:
    """Like `as_markdown`, but make a `tabular`. It needs no LaTeX package."""
    header, *body = (" & ".join(row) + r" \\" for row in rows)
    start = rf"\begin{{tabular}}{{{''.join('r' if right else 'l' for right in is_number)}}}"
    return "\n".join([start, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}", ""])
