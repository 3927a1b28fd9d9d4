"""Checks an entry by recomputing part of it."""

import random
from contextlib import closing
from dataclasses import dataclass

from fidfleet.leaderboard.board import Board
from fidfleet.metrics.feature_set import FeatureSet
from fidfleet.metrics.frechet import Factored, distance
from fidfleet.plan.stager import InputStager
from fidfleet.results.finished import finished_job, outputs_required
from fidfleet.results.superseding import refuse_superseded
from fidfleet_storage.errors import BadInput
from fidfleet_storage.records.job import ShardWork
from fidfleet_storage.records.sets import Output
from fidfleet_storage.repositories.outputs import read_output
from fidfleet_workers.generators.user_code import CodePolicy
from fidfleet_workers.shard.earlier_samples import FEATURE_TOLERANCE, relative_error
from fidfleet_workers.shard.runner import ShardRunner

SCORE_TOLERANCE = 1e-6
TF32_SCORE_TOLERANCE = 1e-3  # exact features may have been stored since, and are then the ones read
CAVEAT = (
    "This checks that the score follows from the stored inputs. "
    "It cannot prove where uploaded images came from."
)


@dataclass(frozen=True)
class Check:
    """One comparison of a stored value with its recomputed one.

    Attributes:
        what: The value that was compared.
        error: The relative difference.
        tolerance: The largest error that passes.
    """

    what: str
    error: float
    tolerance: float
    passed: bool

    def row(self) -> tuple[str, str, str]:
        """The check as a row of a table."""
        detail = f"off by {self.error:.1e}; {self.tolerance:.0e} is allowed"
        return "ok" if self.passed else "FAILED", self.what, detail


def verify_entry(board: Board, name: str, shards: int, stager: InputStager) -> list[Check]:
    """Recompute the features of `shards` shards of the entry called `name`, and then its FID.

    The shards are chosen at random on each call, so that an entrant cannot predict them.
    """
    _, event = board.latest(name)
    if event is None or event.job is None:
        raise BadInput(
            f"The board {board.rules.name} has no scored entry {name!r}. Check the name."
        )
    job, result, sets = finished_job(stager.inputs, event.job)
    refuse_superseded(result)
    stager.hold(job)
    partial, checks = Output("partial", job.protocols[0].id), []
    policy = CodePolicy(tuple(each.partition(":")[0] for each in board.rules.generators), False)
    runner = ShardRunner(stager.workspace.settings.device, stager.inputs, policy)
    chosen = random.SystemRandom().sample(job.samples.shards, min(shards, len(job.samples.shards)))
    with closing(runner), outputs_required(job):
        for shard in sorted(chosen, key=lambda shard: shard.start):
            stored = read_output(board.store, shard.id, partial, job.precision)
            work = ShardWork(job.samples, shard, (partial,), job.precision)
            with stager.progress.stage("Recomputing", shard.count):
                batch_size = stored.provenance.noise_batch_size
                fresh = runner.compute(work, job.protocols, batch_size, stager.progress.advance_to)
            error = relative_error(fresh.arrays[partial], stored.rows)
            what = f"Features of samples {shard.start} to {shard.start + shard.count - 1}"
            checks.append(_check(what, error, FEATURE_TOLERANCE))
        score = distance(_from_features(sets.samples), _from_features(sets.reference)).value
    gap = abs(score - result.fid) / max(score, 1)
    tolerance = TF32_SCORE_TOLERANCE if result.protocol.precision == "tf32" else SCORE_TOLERANCE
    return [*checks, _check("FID, from all the stored features", gap, tolerance)]


def _from_features(stored: FeatureSet) -> Factored:
    """Fit the Gaussian to the rows, because the stored moments are among the things to check."""
    return Factored.of(stored.gaussian() if stored.is_statistics else FeatureSet.gaussian(stored))


def _check(what: str, error: float, tolerance: float) -> Check:
    return Check(what, error, tolerance, error <= tolerance)
