"""Shares the shards of a set of files, or of a checkpoint's samples, among ranks."""

from collections.abc import Callable

from fidfleet.plan.files import Listed, planned
from fidfleet.run.live.session import Session
from fidfleet.run.local_executor import compute_shards
from fidfleet_storage.digest import sha256
from fidfleet_storage.errors import BadInput, FidfleetError
from fidfleet_storage.records.job import ShardWork
from fidfleet_storage.records.sets import ImageSet
from fidfleet_storage.repositories.shard_lookup import unfinished
from fidfleet_workers.shard.runner import Wanted


class PlannedSet:
    """A set as rank 0 plans it. Any other rank that finds the same inputs helps to compute it.

    Args:
        session: This rank's session.
        plan: Lists the set on this rank.
        source: What the user gave on this rank.

    Attributes:
        images: The planned set.
    """

    def __init__(self, session: Session, plan: Callable[[], Listed], source: object) -> None:
        self._session, self._list = session, plan
        ranks = session.ranks
        self.images = ranks.first(self._plan)
        given = ranks.each(lambda: sha256(ascii(source).encode())) if ranks.count > 1 else [""]
        self._names_the_same = given[ranks.rank] == given[0]
        self._helpers = self._find_helpers() if len(set(given)) > 1 else None

    def compute(self, wanted: Wanted) -> None:
        """Compute the shards that rank 0's store lacks, and put them there."""
        session, ranks, images = self._session, self._session.ranks, self.images
        shards = images.shards if wanted.outputs else ()
        work = {s.id: ShardWork(images, s, tuple(wanted.outputs), wanted.precision) for s in shards}
        if not (pending := ranks.first(lambda: unfinished(session.stager.store, work))):
            return
        helpers = self._helpers = self._helpers or self._find_helpers()
        shares = [
            pending[helpers.index(rank) :: len(helpers)] if rank in helpers else []
            for rank in range(ranks.count)
        ]
        mine = [work[shard] for shard in shares[ranks.rank]]

        def compute_mine() -> None:
            with session.stager.progress.stage(images.label, sum(w.shard.count for w in mine)):
                compute_shards(
                    wanted.protocols, wanted.declared, lambda: session.runner, session.stager, mine
                )

        ranks.each(compute_mine)
        session.collect(shares, wanted, session.stager.store)
        session.computed.update(pending)

    def _plan(self) -> ImageSet:
        return planned(self._list())

    def _find_helpers(self) -> list[int]:
        """Have the other ranks hash the set, and return those that can read it, with rank 0."""

        def own_id() -> str | None:
            try:
                return self.images.id if self._session.ranks.is_first else self._plan().id
            except FidfleetError:
                if self._names_the_same:  # with no shared disk, only rank 0 may have it
                    return None
                raise

        found = self._session.ranks.each(own_id)
        if others := [rank for rank, each in enumerate(found) if each not in (None, found[0])]:
            raise BadInput(
                f"Rank {others[0]} has other files for {self.images.label} than rank 0. Give every "
                "rank the whole set, or give each rank's own images as a Dataset or to a Scorer."
            )
        return [rank for rank, each in enumerate(found) if each]
