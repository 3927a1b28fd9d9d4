"""Stores each watch's scores, and the checkpoints that it has already read."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import TypeVar

from fidfleet.metrics.registry import FORECAST
from fidfleet.results.stored import retired_result, stored_result
from fidfleet_storage.backends.store import Store
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.formats.layout import list_keys
from fidfleet_storage.prefetch import prefetch_map
from fidfleet_storage.records.nightly import Point, SeenCheckpoint
from fidfleet_storage.records.result import Result

T = TypeVar("T")


@dataclass(frozen=True)
class Series:
    """The scores of one watch under one set of settings, which can all be compared."""

    store: Store
    watch: str
    id: str

    def points(self) -> list[Point]:
        """Read every point, ordered by step and then by time."""
        points = prefetch_map(self._refreshed, self._read_all("points/", Point).values(), 8)
        return in_order(points)

    def add(self, point: Point) -> None:
        """Store a point, unless its checkpoint already has one."""
        documents.write(self.store, self._key(f"points/{point.digest}.json"), point)

    def remove(self, point: Point) -> None:
        """Delete a point. Its checkpoint is pending again, and so no longer released."""
        self.store.delete(keys.released(self.watch, self.id) + point.digest)
        self.store.delete(self._key(f"points/{point.digest}.json"))

    def seen(self) -> dict[str, SeenCheckpoint]:
        """Return the checkpoints that have already been read, by `Candidate.stamp`."""
        return self._read_all("seen/", SeenCheckpoint)

    def mark_seen(self, stamp: str, checkpoint: SeenCheckpoint) -> None:
        """Record what the file with this `Candidate.stamp` held, so that it is read once."""
        documents.write(self.store, self._key(f"seen/{stamp}.json"), checkpoint)

    def set_released(self, digests: set[str]) -> None:
        """Mark just these checkpoints as no longer needing their features and weights."""
        prefix = keys.released(self.watch, self.id)
        marked, wanted = set(list_keys(self.store, prefix)), {prefix + each for each in digests}
        for key in marked - wanted:
            self.store.delete(key)
        for key in wanted - marked:
            documents.write(self.store, key, "The watch's `keep` has let this checkpoint go.")

    def _refreshed(self, point: Point) -> Point:
        """Update a point from its stored result. A superseded one stays listed, without a FID."""
        if not (point.job and point.score):
            return point
        result = stored_result(self.store, point.job) or retired_result(self.store, point.job)
        if result is None:
            return point
        if result.superseded is None:
            return with_score(point, result)  # --recompute may have changed it
        reason = f"{result.superseded.reason} Its FID was {result.fid:.3f}."
        unscored = replace(point, fid=None, forecast=None, worse_than=None, worse_by=None)
        return replace(unscored, superseded=reason, postponed=None)

    def _read_all(self, folder: str, kind: type[T]) -> dict[str, T]:
        names = list_keys(self.store, self._key(folder))
        records = prefetch_map(lambda key: documents.read(self.store, key, kind), names, 8)
        return {PurePosixPath(key).stem: r for key, r in zip(names, records, strict=True)}

    def _key(self, name: str) -> str:
        return f"{keys.SERIES}{self.watch}/{self.id}/{name}"


def in_order(points: Iterable[Point]) -> list[Point]:
    """Sort points by step, and then by time."""
    return sorted(points, key=lambda p: (p.step is None, p.step, p.time))


def best_of(points: Iterable[Point]) -> Point | None:
    """Return the point with the lowest measured FID, or None if none has one."""
    scored = [point for point in points if point.fid]
    return min(scored, key=lambda point: point.fid.value if point.fid else 0, default=None)


def with_score(point: Point, result: Result) -> Point:
    """Give a point the score of its last job. The FID of too few samples is not recorded."""
    forecast = result.metrics.get(FORECAST) if point.first_job else None
    samples = result.samples.count if point.first_job else None
    fid = None if forecast else result.metrics["fid"]
    return replace(point, job=result.job, fid=fid, forecast=forecast, samples=samples)


def series_ids(store: Store, watch: str) -> list[str]:
    """List the ids of the series in which a watch has points."""
    prefix = f"{keys.SERIES}{watch}/"
    names = (key.removeprefix(prefix).split("/") for key in list_keys(store, prefix))
    return sorted({parts[0] for parts in names if parts[1] == "points"})
