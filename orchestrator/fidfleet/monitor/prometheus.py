"""Exports a snapshot to Prometheus. Jobs, shards and healthy workers are too many to be labels."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from fidfleet.monitor.snapshot import QueueRow, Snapshot
from fidfleet_workers.fleet.state import DURATION_BUCKETS

MAX_LABELS = 100  # limits the number of queues, of watches, and of workers that are set aside
_RETRIES = ("crashed", "lost", "refused", "damaged")


def exposition(now: Snapshot) -> bytes:
    """Format a snapshot in Prometheus's text format."""
    return generate_latest(_Metrics(now))


@dataclass(frozen=True)
class _Metrics(Collector):
    """Adapts one snapshot to the interface that `generate_latest` reads."""

    now: Snapshot

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics. One that is unknown during an outage is omitted, not set to zero."""
        now, totals = self.now, self.now.totals
        # "default" is added, so that an idle fleet reports zero. Only the busiest queues are kept.
        named = {"default": QueueRow("default", 0, 0, 0, 0)} | {q.name: q for q in now.queues}
        queues = sorted(named.values(), key=lambda queue: -queue.shards_pending)[:MAX_LABELS]
        yield GaugeMetricFamily("fidfleet_store_up", "Whether the store answers.", now.store_up)
        if now.broker_up is not None:
            yield GaugeMetricFamily("fidfleet_broker_up", "Whether Redis answers.", now.broker_up)
        if now.store_up:
            yield from _from_store(now, queues)
        if totals is None:  # the rest come from the broker
            return
        if now.store_up:
            yield _gauge("workers", "Usable workers.", "queue", {q.name: q.workers for q in queues})
        text, labels = "A worker that is sent no tasks, and why.", ["worker", "cause"]
        set_aside = GaugeMetricFamily("fidfleet_worker_set_aside", text, labels=labels)
        unwell = [[each.name, each.set_aside.kind] for each in now.workers if each.set_aside]
        for name_and_cause in unwell[:MAX_LABELS]:
            set_aside.add_metric(name_and_cause, 1)
        yield set_aside
        busy = [worker for worker in now.workers if worker.job]
        yield GaugeMetricFamily("fidfleet_workers_busy", "Workers with a task.", len(busy))
        rate = sum(worker.images_per_second or 0 for worker in busy)
        yield GaugeMetricFamily("fidfleet_images_per_second", "The rate of the busy workers.", rate)
        yield CounterMetricFamily("fidfleet_images", "Images in finished shards.", totals.images)
        bounds = [*(str(float(bound)) for bound in DURATION_BUCKETS), "+Inf"]
        buckets = list(zip(bounds, accumulate(totals.shards), strict=True))
        yield HistogramMetricFamily(
            "fidfleet_shard_duration_seconds", "Of finished shards.", buckets, totals.seconds
        )
        age = float("inf") if totals.since_dispatch is None else totals.since_dispatch
        yield GaugeMetricFamily("fidfleet_dispatch_age_seconds", "Since the last dispatch.", age)


def _from_store(now: Snapshot, queues: list[QueueRow]) -> Iterator[Metric]:
    pending = {queue.name: queue.shards_pending for queue in queues}
    yield _gauge("shards_pending", "Unfinished shards of open jobs.", "queue", pending)
    yield _gauge("jobs_open", "Open jobs.", "queue", {q.name: q.jobs for q in queues})
    waits = {queue.name: queue.oldest_wait for queue in queues}
    yield _gauge("oldest_wait_seconds", "The age of the oldest open job.", "queue", waits)
    yield GaugeMetricFamily("fidfleet_summary_age_seconds", "Of those figures.", now.summary_age)
    yield GaugeMetricFamily("fidfleet_jobs_unread", "Open jobs left out of them.", now.jobs_unread)
    retries = CounterMetricFamily(
        "fidfleet_retries", "Tasks that had to be sent again.", labels=["kind"]
    )
    for kind in _RETRIES:
        retries.add_metric([kind], now.failure_counts.get(kind, 0))
    yield retries
    failed = now.failure_counts.get("failed", 0)
    yield CounterMetricFamily("fidfleet_job_failures", "Jobs that failed.", failed)
    ages = {w.last.watch: now.time - (w.last_success or 0) for w in now.nightly[:MAX_LABELS]}
    yield _gauge("nightly_success_age_seconds", "Since a pass last succeeded.", "watch", ages)


def _gauge(name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"fidfleet_{name}", text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
