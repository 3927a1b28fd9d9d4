"""What the store remembers of watches."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from fidfleet_storage import documents, keys
from fidfleet_storage.digest import make_id
from fidfleet_storage.errors import Missing
from fidfleet_storage.records.nightly import Pass, Point, Sighting
from fidfleet_storage.store import Store

_PASSES_KEPT = 10


@dataclass(frozen=True)
class Series:
    """The scores of one watch under one set of settings, which can all be compared."""

    store: Store
    watch: str
    id: str

    def points(self) -> list[Point]:
        """In order of step, and then of time."""
        with ThreadPoolExecutor(8) as pool:
            names = self.store.keys(self._key("points/"))
            points = pool.map(lambda key: documents.read(self.store, key, Point), names)
            return sorted(points, key=lambda p: (p.step is None, p.step, p.time))

    def add(self, point: Point) -> None:
        documents.write(self.store, self._key(f"points/{point.digest}.json"), point)

    def remove(self, point: Point) -> None:
        self.store.delete(self._key(f"points/{point.digest}.json"))

    def sighting(self, stamp: str) -> Sighting | None:
        try:
            return documents.read(self.store, self._key(f"seen/{stamp}.json"), Sighting)
        except Missing:
            return None

    def note(self, stamp: str, sighting: Sighting) -> None:
        documents.write(self.store, self._key(f"seen/{stamp}.json"), sighting)

    def _key(self, name: str) -> str:
        return f"{keys.SERIES}{self.watch}/{self.id}/{name}"


def told_key(watch: str, news: object) -> str:
    return f"{keys.SERIES}{watch}/told/{make_id(news)}.json"


def series_ids(store: Store, watch: str) -> list[str]:
    prefix = f"{keys.SERIES}{watch}/"
    names = (key.removeprefix(prefix).split("/") for key in store.keys(prefix))
    return sorted({parts[0] for parts in names if parts[1] == "points"})


def record_pass(store: Store, done: Pass) -> None:
    """Only the last few are kept, and the last that succeeded."""
    prefix, outcome = f"{keys.PASSES}{done.watch}/", "failed" if done.error else "ok"
    documents.write(store, f"{prefix}{done.time:017.6f}-{uuid.uuid4().hex[:6]}.{outcome}", done)
    names = store.keys(prefix)
    for key in set(names[:-_PASSES_KEPT]) - {*[key for key in names if key.endswith(".ok")][-1:]}:
        store.delete(key)


def last_passes(store: Store) -> dict[str, tuple[Pass, Pass | None]]:
    """By watch: its latest pass, and the latest that succeeded."""
    names = store.keys(keys.PASSES)
    latest = {key.split("/")[2]: key for key in names}
    good = {key.split("/")[2]: key for key in names if key.endswith(".ok")}
    passes = {key: documents.read(store, key, Pass) for key in {*latest.values(), *good.values()}}
    return {watch: (passes[key], passes.get(good.get(watch, ""))) for watch, key in latest.items()}
