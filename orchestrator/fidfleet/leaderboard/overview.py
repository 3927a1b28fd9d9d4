"""Summarises every board of a store."""

from dataclasses import dataclass

from fidfleet.leaderboard.board import Board, board_names
from fidfleet.leaderboard.standings import Standing, standings
from fidfleet.leaderboard.tables import describe_rules
from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import Unreadable


@dataclass(frozen=True)
class BoardSummary:
    """One board at a glance.

    Attributes:
        rules: Its rules, in one line.
        entries: The number of its entries, apart from withdrawn ones.
        leader: The entry that is ranked first, if there is one.
        error: Why its rules cannot be read. If this is set, nothing else is known.
    """

    name: str
    rules: str | None = None
    entries: int | None = None
    leader: Standing | None = None
    error: str | None = None


def summarise_boards(store: Store) -> list[BoardSummary]:
    """Describe each board, in order of name. One with damaged rules does not hide the others."""
    return [_summarise(store, name) for name in board_names(store)]


def _summarise(store: Store, name: str) -> BoardSummary:
    try:
        board = Board.open(store, name)
    except Unreadable as error:
        return BoardSummary(name, error=str(error))
    entries = [entry for entry in standings(board) if entry.state != "withdrawn"]
    # An unreadable entry might be the best one.
    is_known = all(entry.state != "unreadable" for entry in entries)
    leader = next((entry for entry in entries if entry.rank and is_known), None)
    return BoardSummary(name, describe_rules(board.rules), len(entries), leader)
