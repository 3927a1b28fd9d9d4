"""Reads and writes a board's rules and entry events in the store."""

import unicodedata
from dataclasses import dataclass
from typing import Self

from fidfleet_storage.backends.store import Store
from fidfleet_storage.digest import make_id
from fidfleet_storage.errors import BadInput, unknown
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.formats.layout import list_keys
from fidfleet_storage.records.boards import EntryEvent, Rules
from fidfleet_storage.repositories.references import check_name

_RULES = f"{keys.BOARDS}rules/"


def entry_id(name: str) -> str:
    """Hash an entry's name, ignoring case, spacing and how accents are encoded."""
    return make_id(" ".join(unicodedata.normalize("NFKC", name).casefold().split()))[:20]


def board_names(store: Store) -> list[str]:
    """Return the names of the store's boards."""
    return [key[len(_RULES) : -len(".json")] for key in list_keys(store, _RULES)]


def _rules_key(name: str) -> str:
    check_name("board", name)
    return f"{_RULES}{name}.json"


@dataclass(frozen=True)
class Board:
    """A leaderboard: its fixed rules, and an append-only log of events for each entry."""

    store: Store
    rules: Rules

    @classmethod
    def create(cls, store: Store, rules: Rules) -> Self:
        """Store the rules of a new board. Raises if the name is taken."""
        if not documents.write(store, _rules_key(rules.name), rules):
            cls.check_new(store, rules.name)
        return cls(store, rules)

    @staticmethod
    def check_new(store: Store, name: str) -> None:
        """Raise if a board called `name` already exists."""
        if store.exists(_rules_key(name)):
            raise BadInput(f"The board {name!r} exists, and rules cannot change. Use another name.")

    @classmethod
    def open(cls, store: Store, name: str) -> Self:
        """Read an existing board by name."""
        if rules := documents.find(store, _rules_key(name), Rules):
            return cls(store, rules)
        raise unknown("board", name, board_names(store) or ["(there are none)"])

    def history(self, entry: str | None = None) -> list[str]:
        """List the event keys of the entry named `entry`, or of all, oldest first per entry."""
        return list_keys(self.store, self._prefix + (f"{entry_id(entry)}/" if entry else ""))

    def latest_keys(self) -> list[str]:
        """List the key of each entry's latest event."""
        return list({key.rpartition("/")[0]: key for key in self.history()}.values())

    def event(self, key: str) -> EntryEvent:
        """Read the event at a key from `history` or `latest_keys`."""
        return documents.read(self.store, key, EntryEvent)

    def latest(self, entry: str) -> tuple[int, EntryEvent | None]:
        """Return the number and content of the named entry's latest event, or (0, None)."""
        history = self.history(entry)
        if not history:
            return 0, None
        return int(history[-1].rpartition("/")[2].partition(".")[0]), self.event(history[-1])

    def append(self, after: int, event: EntryEvent) -> bool:
        """Log `event` after event number `after`. Return False if another writer did first."""
        key = f"{self._prefix}{entry_id(event.name)}/{after + 1:06d}.json"
        return documents.write(self.store, key, event)

    @property
    def _prefix(self) -> str:
        return f"{keys.BOARDS}entries/{self.rules.name}/"
