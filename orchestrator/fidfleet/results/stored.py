"""Reads a job's stored result, and archives it when the job is computed again."""

import time
from dataclasses import replace

from fidfleet.results.superseding import why_superseded
from fidfleet_storage.backends.store import Store
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.formats.layout import list_keys
from fidfleet_storage.records.result import Result, Superseded


def stored_result(store: Store, job_id: str) -> Result | None:
    """Return a job's result, if it has one, with `superseded` set if it is known to be wrong."""
    result = documents.find(store, keys.result(job_id), Result)
    return replace(result, superseded=why_superseded(store, result)) if result else None


def retire_result(store: Store, result: Result, reason: str) -> None:
    """Archive a result, marked as superseded for `reason`, so that a new one can be stored."""
    key = f"{keys.earlier_results(result.job)}{time.time_ns()}.json"
    documents.write(store, key, replace(result, superseded=Superseded(reason)))
    store.delete(keys.result(result.job))
    store.delete(keys.report_images(result.job))  # the next reduce draws the pictures again
    store.delete(keys.influences(result.job))


def retired_result(store: Store, job_id: str) -> Result | None:
    """Return a job's most recently archived result, or None."""
    earlier = list_keys(store, keys.earlier_results(job_id))
    return documents.read(store, earlier[-1], Result) if earlier else None
