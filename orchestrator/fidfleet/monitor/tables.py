"""A snapshot as tables, which the terminal and the page share."""

from fidfleet.monitor.snapshot import Snapshot, WatchRow

Table = list[list[str]]

_MOST_ROWS = 200


def sections(now: Snapshot) -> dict[str, Table | str]:
    """By title: rows under a header, or the reason that there are none."""
    unknown = "Unknown while the {} is down."
    from_store = "None." if now.store_up else unknown.format("store")
    from_broker = {
        True: "None.",
        False: unknown.format("broker"),
        None: "Unknown without a broker.",
    }
    queues = [
        [
            q.name,
            str(q.workers) if now.broker_up else "?",
            str(q.jobs),
            f"{q.shards_pending:,}",
            duration(q.oldest_wait if q.jobs else None),
        ]
        for q in now.queues
    ]
    workers = [
        [
            w.name,
            ", ".join(w.queues),
            w.device,
            f"{w.memory / 1e9:.1f} GB" if w.memory else "–",
            f"{w.images_per_second:,.1f}" if w.images_per_second else "–",
            f"{w.shard[:8]} of job {w.job}" if w.shard else "idle",
        ]
        for w in now.workers
    ]
    jobs = [
        [
            j.job,
            j.queue,
            f"{j.images_done:,} of {j.images_total:,}",
            duration(j.seconds_left),
            j.label,
        ]
        for j in now.jobs
    ]
    failures = [
        [
            f"{duration(now.time - f.event.time)} ago",
            f.event.kind,
            f.job,
            f.event.worker or "–",
            f.event.message,
        ]
        for f in now.failures
    ]
    nightly = [
        [w.last.watch, f"{duration(now.time - w.last.time)} ago", _outcome(w)] for w in now.nightly
    ]
    return {
        "Queues": _table(
            ["Queue", "Workers", "Jobs", "Shards pending", "Oldest wait"], queues, from_store
        ),
        "Workers": _table(
            ["Worker", "Queues", "Device", "Memory", "Images/s", "Shard"],
            workers,
            from_broker[now.broker_up],
        ),
        "Open jobs": _table(["Job", "Queue", "Images", "Time left", "Samples"], jobs, from_store),
        "Recent failures": _table(["When", "Kind", "Job", "Worker", "Cause"], failures, from_store),
        "Nightly": _table(["Watch", "Last pass", "Outcome"], nightly, from_store),
    }


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "–"
    for unit, size in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def _outcome(watch: WatchRow) -> str:
    last = watch.last
    return last.error or f"{last.scored} scored, {last.failed} failed, {last.regressions} worse"


def _table(header: list[str], rows: Table, otherwise: str) -> Table | str:
    more = [[f"and {len(rows) - _MOST_ROWS:,} more", *[""] * (len(header) - 1)]]
    return [header, *rows[:_MOST_ROWS], *more * (len(rows) > _MOST_ROWS)] if rows else otherwise
