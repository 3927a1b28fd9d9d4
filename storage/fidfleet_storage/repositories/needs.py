"""Works out from a store's records who needs which shards and uploads."""

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, cast

from fidfleet_storage.backends.store import Store
from fidfleet_storage.digest import make_id
from fidfleet_storage.errors import Unreadable
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.formats.layout import GC_ROOTS, content_of
from fidfleet_storage.locks.gc_holds import HOLD_SECONDS
from fidfleet_storage.prefetch import prefetch_map
from fidfleet_storage.records.job import GcHold, Job
from fidfleet_storage.records.labels import JobLabel
from fidfleet_storage.records.objects import Kept, Manifest, StoredObject, UploadHold
from fidfleet_storage.repositories.joblog import JobLog
from fidfleet_storage.repositories.labels import LabelKey

KeeperKind = Literal[
    "reference",
    "board",
    "watch",
    "fetched weights",
    "command",  # which is running or was killed; its name is the key of its hold
    "open jobs",
    "recent jobs",
    "live jobs",
    "unreadable records",
]


@dataclass(frozen=True, order=True)
class Keeper:
    """A reason why objects stay in the store, such as the board called `name`."""

    kind: KeeperKind
    name: str = ""

    @property
    def is_at_work(self) -> bool:
        """Whether it may be reading or writing its objects right now."""
        return self.kind in ("command", "open jobs")


@dataclass
class Needs:
    """What a store's records said at one time.

    Attributes:
        by_keeper: The jobs, shards and uploads that each keeper needs.
        holds: By key, the holds of commands that may still be running.
        jobs: By id, the records of the jobs that were read.
        released: By watch, its jobs for the checkpoints that its `keep` has let go.
        unreadable: The errors of records that could not be read, and so might need anything.
    """

    by_keeper: dict[Keeper, set[Kept]] = field(default_factory=lambda: defaultdict(set))
    holds: dict[StoredObject, GcHold | UploadHold] = field(default_factory=dict)
    jobs: dict[str, Job] = field(default_factory=dict)
    released: dict[str, list[Job]] = field(default_factory=dict)
    unreadable: list[str] = field(default_factory=list)

    @property
    def errors(self) -> list[str]:
        """Those in `unreadable`, sorted, and each only once."""
        return sorted(set(self.unreadable))


class NeedsReader:
    """Reads `Needs` from a store.

    It remembers jobs and manifests, which never change. So a caller that has read them once
    beforehand holds gc's lock for little more than some listings.
    """

    def __init__(self, store: Store) -> None:
        self.store, self._known = store, dict[str, Any]()

    def at_work(self) -> Needs:
        """Read only what running commands and open jobs need.

        Holds come first, because a command removes its hold only after writing what replaces it.
        """
        needs, limit = Needs(), time.time() - HOLD_SECONDS
        listed = {each.key: each for each in self.objects(keys.GC_HOLDS) if each.modified >= limit}
        for key, hold in self.records(listed, needs.unreadable).items():
            needs.holds[listed[key]] = hold
            if held := hold.job if isinstance(hold, GcHold) else hold:
                needs.by_keeper[Keeper("command", key)].update(held.keeps())
        opened = {each.job for each in JobLog(self.store).open_rounds()}
        for job in self.records(map(keys.job, opened), needs.unreadable).values():
            needs.by_keeper[Keeper("open jobs")].update(job.keeps())
        return needs

    def everything(self, recent_since: float) -> Needs:
        """Read all needs. A job counts as recent if any of its objects is from that time on."""
        needs = self.at_work()
        kept_jobs, let_go = self._read_roots(needs)
        of_jobs = list(self.objects(keys.JOBS))
        records = (each.key for each in of_jobs if content_of(each.key) is Job)
        needs.jobs = {job.id: job for job in self.records(records, needs.unreadable).values()}
        released = self._find_released(needs, kept_jobs, let_go, of_jobs)
        recent = {_job_id(each) for each in of_jobs if each.modified >= recent_since}
        kept_jobs[Keeper("recent jobs")] = recent - released
        for keeper, ids in kept_jobs.items():
            for job in ids & needs.jobs.keys():
                needs.by_keeper[keeper].update(needs.jobs[job].keeps())
        return needs

    def objects(self, prefix: str) -> Iterable[StoredObject]:
        """List the objects under a prefix, without stray files."""
        return (each for each in self.store.objects(prefix) if content_of(each.key))

    def records(self, names: Iterable[str], unreadable: list[str]) -> dict[str, Any]:
        """Read records by key. The error of one that cannot be read is added to `unreadable`."""

        def read(key: str) -> Any:
            try:
                return documents.find(self.store, key, cast(type, content_of(key)))
            except Unreadable as error:
                unreadable.append(str(error))
                return None

        wanted = list(names)
        new = [key for key in wanted if key not in self._known]
        found = dict(zip(new, prefetch_map(read, new, 8), strict=True))
        self._known |= {k: each for k, each in found.items() if isinstance(each, Job | Manifest)}
        return {key: each for key in wanted if (each := self._known.get(key) or found[key])}

    def _read_roots(self, needs: Needs) -> tuple[dict[Keeper, set[str]], dict[Keeper, set[str]]]:
        """Add the needs of the `GC_ROOTS`. Return the ids of the jobs they keep, and let go."""
        listed = {key for prefix in GC_ROOTS for key in self.store.keys(prefix)}
        roots = (key for key in listed if hasattr(content_of(key), "keeps"))
        kept, let_go = defaultdict[Keeper, set[str]](set), defaultdict[Keeper, set[str]](set)
        for key, record in self.records(roots, needs.unreadable).items():
            keeper, wanted = _keeper_of(key), set(record.keeps())
            jobs = {name for kind, name in wanted if kind == "job" and name}
            if keeper.kind == "watch" and (
                keys.released(keeper.name, key.split("/")[3]) + record.digest in listed
            ):
                let_go[keeper] |= jobs
            else:
                kept[keeper] |= jobs
                needs.by_keeper[keeper] |= wanted
        return kept, let_go

    def _find_released(
        self,
        needs: Needs,
        kept: dict[Keeper, set[str]],
        let_go: dict[Keeper, set[str]],
        of_jobs: list[StoredObject],
    ) -> set[str]:
        """Fill in `needs.released`, and return the ids of the jobs that nobody else asked for.

        A race makes jobs at counts that no point names, so a checkpoint's jobs are found by their
        generator. Their labels then tell whether a user or another watch has run them too.
        """
        labels = defaultdict[str, list[str]](list)
        for each in of_jobs:
            if content_of(each.key) is JobLabel:
                labels[_job_id(each)].append(each.key)
        generators = {
            job.id: make_id(job.samples.generator)
            for job in needs.jobs.values()
            if job.samples.generator
        }
        watches = defaultdict[str, set[str]](set)  # by generator, those that have let it go
        for watch, ids in let_go.items():
            still_kept = set(map(generators.get, kept[watch]))
            for generator in filter(None, set(map(generators.get, ids)) - still_kept):
                watches[generator].add(watch.name)
        named, released = set().union(*let_go.values()), set[str]()
        for job, generator in generators.items():
            if generator not in watches or not (labels[job] or job in named):
                continue
            askers = {LabelKey.parse(key).read(self.store).tags.get("watch") for key in labels[job]}
            if askers <= watches[generator]:
                released.add(job)
                for name in watches[generator]:
                    needs.released.setdefault(name, []).append(needs.jobs[job])
        return released


def _job_id(found: StoredObject) -> str:
    return found.key.split("/")[2]


def _keeper_of(key: str) -> Keeper:
    """Name the owner of a record under `GC_ROOTS`."""
    folders = key.removesuffix(".json").split("/")
    if key.startswith(keys.REFERENCES):
        return Keeper("reference", folders[2])
    if key.startswith(keys.BOARDS):
        return Keeper("board", folders[3])
    return Keeper("watch", folders[2]) if key.startswith(keys.SERIES) else Keeper("fetched weights")
