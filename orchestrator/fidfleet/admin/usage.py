"""Adds up what takes a store's space, by kind and by what keeps it."""

from collections import Counter
from dataclasses import dataclass

from fidfleet.admin.garbage import GcOptions, find_garbage
from fidfleet_storage.backends.listed import ListedStore
from fidfleet_storage.backends.store import Store
from fidfleet_storage.formats import keys
from fidfleet_storage.formats.layout import content_of
from fidfleet_storage.repositories.compaction import find_scatters
from fidfleet_storage.repositories.needs import NeedsReader

_BY_PREFIX = {
    keys.CHUNKS: "uploaded inputs",
    keys.BUNDLES: "uploaded inputs",
    keys.FACTORS: "cached factors",
    keys.STATISTICS: "imported statistics",
    keys.JOBS: "jobs and results",
}
_BY_OUTPUT = {
    "partial": "features",
    "spatial": "features",
    "thumbnails": "thumbnails",
    "images": "saved samples",
}


@dataclass(frozen=True)
class Share:
    """The space that one keeper needs.

    Attributes:
        kind: A `KeeperKind`; "always" for what gc does not delete, such as results; "cache" for
            what it deletes once it is old; or "nothing" for what it would delete now.
        name: That of a watch, board or reference, or the key of a command's hold.
        bytes: All that it needs. Several keepers may need the same object.
        alone: The bytes that no other keeper needs.
    """

    kind: str
    name: str | None
    bytes: int
    alone: int


@dataclass(frozen=True)
class Usage:
    """What takes a store's space, with the largest first.

    Attributes:
        bytes: The total.
        kinds: The bytes of each kind of object, which add up to the total.
        kept_by: The bytes that each keeper needs.
        unreadable: The errors of records whose needs are unknown.
    """

    bytes: int
    kinds: dict[str, int]
    kept_by: list[Share]
    unreadable: list[str]


def measure_usage(store: Store, older_than: float) -> Usage:
    """Measure a store with one listing. Jobs up to `older_than` seconds old count as recent."""
    listed = ListedStore(store, ("",))
    garbage = find_garbage(NeedsReader(listed), GcOptions(older_than))
    objects = list(listed.objects(""))
    scatters = find_scatters(listed, objects, garbage.needs.jobs.values())
    unneeded = {found for of_a_kind in garbage.by_kind.values() for found in of_a_kind}
    kinds = Counter({"scatter matrices": sum(scatters.values())})
    needed, alone = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for found in objects:
        kinds[_kind_of(found.key)] += found.size - scatters.get(found, 0)
        keepers: list[tuple[str, str]] = [(k.kind, k.name) for k in garbage.kept.get(found, ())]
        if not keepers:
            expires = found.key.startswith((keys.FACTORS, keys.FAILURES, keys.GC_HOLDS))
            keepers = [("nothing" if found in unneeded else "cache" if expires else "always", "")]
        for keeper in keepers:
            needed[keeper] += found.size
            alone[keeper] += found.size if len(keepers) == 1 else 0
    shares = [Share(k, name or None, n, alone[k, name]) for (k, name), n in needed.most_common()]
    return Usage(kinds.total(), dict((+kinds).most_common()), shares, garbage.needs.errors)


def _kind_of(key: str) -> str:
    if key.startswith(keys.SET_ASIDE):
        return "set aside"
    if not content_of(key):
        return "other files"
    if keys.is_part(key):
        return "parts of shards"
    if key.startswith(keys.SHARDS):
        output = key.rpartition("/")[2].removesuffix(".h5").partition("-")[0]
        return _BY_OUTPUT.get(output, "metrics' values")
    return next((kind for at, kind in _BY_PREFIX.items() if key.startswith(at)), "other records")
