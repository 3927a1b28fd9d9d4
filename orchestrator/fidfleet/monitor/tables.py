"""A snapshot as tables, which the terminal and the page share."""

from fidfleet.monitor.snapshot import JobRow, QueueRow, Snapshot, WatchRow, WorkerRow
from fidfleet_storage.records.job import Failure

Table = list[list[str]]

_MOST_ROWS = 200


def sections(now: Snapshot) -> dict[str, Table | str]:
    """Map the title of each section to its table, or to a sentence on why it is empty."""
    from_store = "None." if now.store_up else "Unknown while the store is down."
    from_broker = "None." if now.broker_up else "Unknown while the broker is down."
    if now.broker_up is None:
        from_broker = "Unknown without a broker."
    workers = sorted(now.workers, key=lambda worker: not worker.set_aside)
    return {
        "Queues": _table([_queue_cells(queue, now) for queue in now.queues], from_store),
        "Workers": _table([_worker_cells(worker) for worker in workers], from_broker),
        "Open jobs": _table([_job_cells(job) for job in now.jobs], from_store),
        "Recent failures on workers": _table(
            [_failure_cells(each, now) for each in now.failures], from_store
        ),
        "Nightly": _table([_watch_cells(watch, now) for watch in now.nightly], from_store),
    }


def age_note(now: Snapshot) -> str | None:
    """Say how old the figures of the open jobs are, and how many jobs they leave out."""
    if not (now.jobs or now.jobs_unread):
        return None
    age = f"The figures of the jobs are {duration(now.summary_age)} old."
    return f"{age} They leave out {now.jobs_unread:,} not read yet." if now.jobs_unread else age


def duration(seconds: float | None) -> str:
    """Format a duration in the largest unit that it has at least two of."""
    if seconds is None:
        return "–"
    for unit, size in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def _queue_cells(queue: QueueRow, now: Snapshot) -> dict[str, str]:
    return {
        "Queue": queue.name,
        "Workers": str(queue.workers) if now.broker_up else "?",
        "Jobs": str(queue.jobs),
        "Shards pending": f"{queue.shards_pending:,}",
        "Oldest wait": duration(queue.oldest_wait if queue.jobs else None),
    }


def _worker_cells(worker: WorkerRow) -> dict[str, str]:
    doing = f"{worker.shard[:8]} of job {worker.job}" if worker.shard else "idle"
    return {
        "Worker": worker.name,
        "Queues": ", ".join(worker.queues),
        "Device": worker.device,
        "Memory": f"{worker.memory / 1e9:.1f} GB" if worker.memory else "–",
        "Images/s": f"{worker.images_per_second:,.1f}" if worker.images_per_second else "–",
        "Shard": "set aside" if worker.set_aside else doing,
    }


def _job_cells(job: JobRow) -> dict[str, str]:
    return {
        "Job": job.job,
        "Queue": job.queue,
        "Images": f"{job.images_done:,} of {job.images_total:,}",
        "Time left": duration(job.seconds_left),
        "Samples": job.label,
    }


def _failure_cells(failure: Failure, now: Snapshot) -> dict[str, str]:
    return {
        "When": f"{duration(now.time - failure.event.time)} ago",
        "Kind": failure.event.kind,
        "Job": failure.job,
        "Worker": failure.event.worker or "–",
        "Cause": failure.event.message,
    }


def _watch_cells(watch: WatchRow, now: Snapshot) -> dict[str, str]:
    last = watch.last
    outcome = last.error or f"{last.scored} scored, {last.failed} failed, {last.regressions} worse"
    ago = f"{duration(now.time - last.time)} ago"
    return {"Watch": last.watch, "Last pass": ago, "Outcome": outcome}


def _table(rows: list[dict[str, str]], if_empty: str) -> Table | str:
    """Lay out rows that map each heading to a cell, and count any that are left off."""
    if not rows:
        return if_empty
    table = [list(rows[0]), *(list(row.values()) for row in rows[:_MOST_ROWS])]
    if len(rows) > _MOST_ROWS:
        table.append([f"and {len(rows) - _MOST_ROWS:,} more", *[""] * (len(rows[0]) - 1)])
    return table
