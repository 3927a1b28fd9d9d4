"""One pass over a watch: scores new checkpoints, detects regressions and sends alerts."""

import time
from dataclasses import replace

from fidfleet.config.specs import GeneratorSpec
from fidfleet.nightly.outcome import Outcome, describe_point
from fidfleet.nightly.promotion import promote
from fidfleet.nightly.regressions import flag_regression
from fidfleet.nightly.retention import apply_keep
from fidfleet.nightly.series import Series, in_order, with_score
from fidfleet.nightly.watch import Watch
from fidfleet.nightly.webhook import WebhookNotifier
from fidfleet.plan.checkpoints import Candidate, find_checkpoints
from fidfleet.plan.generated import plan_generator, with_checkpoint
from fidfleet.plan.job import JobPlanner
from fidfleet.plan.precision import own_id
from fidfleet.plan.stager import InputStager, open_stager
from fidfleet.results.finished import find_job
from fidfleet.results.stored import stored_result
from fidfleet.run.jobs import start_job
from fidfleet.run.labelling import label_of
from fidfleet.run.reuse import prepare_reuse
from fidfleet.run.status import wait_for
from fidfleet_storage.errors import BadInput, FidfleetError, JobFailed, NoUsableWorker
from fidfleet_storage.locks.lock import locked
from fidfleet_storage.records.labels import JobLabel
from fidfleet_storage.records.nightly import Pass, Point, SeenCheckpoint
from fidfleet_storage.repositories.passes import record_pass


def run_pass(watch: Watch, retry: bool) -> Outcome:
    """Score a watch's new checkpoints, and with `retry` its failed ones. Errors are returned."""
    outcome, config = Outcome(watch.config.name), watch.config
    try:
        with open_stager(watch.spec.run, check_broker=False) as stager:
            store, settings = stager.store, stager.workspace.settings
            notifier = WebhookNotifier(store, config.name, config.webhook or settings.webhook)
            with locked(store, f"watch-{config.name}", 2 * settings.lease_seconds):
                try:
                    _Pass(watch, stager, outcome).run(notifier, retry)
                except FidfleetError as error:
                    outcome.error = error
                    notifier.send([str(error), time.strftime("%F")], f"the pass failed. {error}")
                record_pass(store, _summary(outcome))
    except FidfleetError as error:
        outcome.error = error
    return outcome


class _Pass:
    """The state of one pass, which runs under the watch's lock and fills in an `Outcome`."""

    def __init__(self, watch: Watch, stager: InputStager, outcome: Outcome) -> None:
        self._watch, self._stager, self._outcome = watch, stager, outcome
        self._store, spec = stager.store, watch.spec
        assert isinstance(spec.samples, GeneratorSpec)
        if spec.run.broker:
            stager.workspace.check_broker()
        self._planner = JobPlanner(spec, stager)
        self._template = plan_generator(spec.samples, spec.run.shard_size, stager)
        self._series, self._seen = self._open_series()
        outcome.series = self._series.id
        self._points = {point.digest: point for point in self._series.points()}
        self._planned = False

    def _open_series(self) -> tuple[Series, dict[str, SeenCheckpoint]]:
        """Find the series of the watch's settings, and the checkpoints that it has seen.

        A series that began as exact stays so. An exact watch never joins one that allows TF32.
        """
        # The id of a job without a checkpoint covers every setting that could change a score.
        job = self._planner.unsettled(self._template)
        series = Series(self._store, self._watch.config.name, job.id[:12])
        seen = series.seen()
        allows_tf32 = any(each.allows_tf32 for each in seen.values())
        if allows_tf32 and job.precision == "float32":
            series = replace(series, id=own_id(series.id, "float32"))
            return series, series.seen()
        if seen and not allows_tf32:
            self._planner.pin_float32()
        return series, seen

    def run(self, notifier: WebhookNotifier, retry: bool) -> None:
        """Start a job for each new checkpoint, record the results, alert, and free space."""
        config, now = self._watch.config, time.time()
        for point in [point for point in self._points.values() if point.error]:
            if retry or (point.job and stored_result(self._store, point.job)):
                self._series.remove(self._points.pop(point.digest))
        candidates = find_checkpoints(config.checkpoints, config.marker)
        seen = self._seen
        # An interrupted pass started these jobs. Training may have deleted their files since.
        unfinished = {stamp for stamp, each in seen.items() if each.digest not in self._points}
        for candidate in candidates:
            if not candidate.complete or now - candidate.modified < config.settle_seconds:
                self._outcome.waiting.append(candidate.location)
            elif candidate.stamp in unfinished or candidate.stamp not in seen:
                unfinished.discard(candidate.stamp)
                if record := self._start(candidate):
                    seen[candidate.stamp] = record
        for stamp in unfinished:
            self._restart(seen[stamp])
        if self._planned:  # planning may have marked earlier scores as superseded
            self._points |= {p.digest: p for p in self._series.points() if p.superseded}
        # Collect the results in step order. A fleet has been running all the jobs in parallel.
        forecasts: dict[str, Point] = {}
        for record in sorted(seen.values(), key=lambda s: (s.step is None, s.step, s.modified)):
            if record.digest in self._points:  # such as latest.pt and its numbered copy
                self._adopt_step(self._points[record.digest], record)
            elif record.digest not in forecasts:
                if (point := self._wait_for(record)).forecast:
                    forecasts[point.digest] = point
                else:
                    self._add_judged(point)
        self._promote(list(forecasts.values()))
        self._notify(notifier, candidates)
        if config.keep:
            self._outcome.freed = apply_keep(self._series, config.keep, self._stager.inputs)

    def _notify(self, notifier: WebhookNotifier, candidates: list[Candidate]) -> None:
        config, now = self._watch.config, time.time()
        for point in self._points.values():
            if point.error or point.worse_than:
                identity = [self._series.id, point.digest, bool(point.error)]
                notifier.send(identity, describe_point(point))
        times = [each.modified for each in candidates] or [p.time for p in self._points.values()]
        if not times:
            self._outcome.stale = f"nothing matches {config.checkpoints}."
        elif config.stale_hours and now - max(times) > config.stale_hours * 3600:
            self._outcome.stale = f"no new checkpoint for {(now - max(times)) / 3600:.0f} hours."
        if self._outcome.stale:
            notifier.send(["stale", max(times, default=0)], self._outcome.stale)

    def _start(self, candidate: Candidate) -> SeenCheckpoint | None:
        """Hash a checkpoint and start its job if needed. Return None if it cannot be planned."""
        digest, job_id = candidate.stamp, None  # the stamp identifies a file that cannot be read
        if digest in self._points:
            return None
        location, step = candidate.location, candidate.step
        self._planned = True
        with self._stager.nested() as stager:
            try:
                job = self._planner.job_for(with_checkpoint(self._template, location, stager))
                digest, job_id = job.samples.id, job.id
                known = self._points.get(digest)
                # `prepare_reuse` refuses a stored score that is known to be wrong, or retires it.
                if not known or not (known.error or prepare_reuse(job, stager)[0]):
                    start_job(job, stager, label=self._label(step))
            except BadInput as error:
                self._add(Point(digest, location, step, time.time(), job_id, error=str(error)))
        if job_id is None:
            return None
        allows_tf32 = self._planner.protocols[0].precision == "auto" or None
        record = SeenCheckpoint(digest, job_id, location, step, candidate.modified, allows_tf32)
        self._series.mark_seen(candidate.stamp, record)
        return record

    def _restart(self, record: SeenCheckpoint) -> None:
        """Resume a job with the watch's current settings, such as a corrected queue."""
        with self._stager.nested() as stager:
            try:
                start_job(find_job(self._store, record.job), stager, label=self._label(record.step))
            except BadInput as error:
                self._add(replace(_point(record), error=str(error)))

    def _label(self, step: int | None) -> JobLabel:
        """Name a checkpoint's job after the watch, and tag it with its step."""
        name, given = self._watch.config.name, label_of(self._watch.spec)
        tags = {"watch": name, **({} if step is None else {"step": step}), **given.tags}
        return replace(given, name=name, tags=tags)

    def _adopt_step(self, point: Point, copy: SeenCheckpoint) -> None:
        """Give a point without a step the name and step of an identical, numbered checkpoint."""
        if point.step is None and copy.step is not None and not point.superseded:
            self._update(replace(point, checkpoint=copy.checkpoint, step=copy.step))

    def _wait_for(self, record: SeenCheckpoint) -> Point:
        point = replace(_point(record), first_job=record.job if self._watch.spec.forecast else None)
        try:
            result = wait_for(self._stager.workspace, record.job, self._stager.progress)
        except NoUsableWorker:
            raise
        except JobFailed as error:
            return replace(point, error=str(error))
        return with_score(point, result)

    def _promote(self, new: list[Point]) -> None:
        known, watch = in_order(self._points.values()), self._watch
        for point in promote(new, known, watch, self._template, self._planner, self._stager):
            if point.digest not in self._points:
                self._add_judged(point)
                continue
            self._update(point)  # it was postponed
            if point.fid or point.error:  # otherwise it was beaten, which is no news
                self._outcome.points.append(point)

    def _add_judged(self, point: Point) -> None:
        self._add(
            flag_regression(point, self._points.values(), self._watch, self._stager.workspace)
        )

    def _update(self, point: Point) -> None:
        """Store a point in place of the one that its checkpoint has."""
        self._series.remove(point)
        self._series.add(point)
        self._points[point.digest] = point

    def _add(self, point: Point) -> None:
        self._series.add(point)
        self._points[point.digest] = point
        self._outcome.points.append(point)


def _point(record: SeenCheckpoint) -> Point:
    return Point(record.digest, record.checkpoint, record.step, time.time(), record.job)


def _summary(outcome: Outcome) -> Pass:
    return Pass(
        outcome.watch,
        time.time(),
        outcome.series,
        scored=sum(not point.error for point in outcome.points),
        failed=sum(bool(point.error) for point in outcome.points),
        regressions=sum(bool(point.worse_than) for point in outcome.points),
        error=str(outcome.error) if outcome.error else None,
    )
