"""A job's stored result, and those that it had before it was computed again."""

import time
from dataclasses import replace

from fidfleet.results.superseding import why_superseded
from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import Missing
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.formats.layout import list_keys
from fidfleet_storage.records.result import Result, Superseded


def stored_result(store: Store, job_id: str) -> Result | None:
    """With `superseded` filled in if it is known to be wrong."""
    try:
        result = documents.read(store, keys.result(job_id), Result)
    except Missing:
        return None
    return replace(result, superseded=why_superseded(store, result))


def retire_result(store: Store, result: Result, reason: str) -> None:
    """Make room for a new result of the same job, and keep this one."""
    key = f"{keys.earlier_results(result.job)}{time.time_ns()}.json"
    documents.write(store, key, replace(result, superseded=Superseded(reason)))
    store.delete(keys.result(result.job))
    store.delete(keys.exhibits(result.job))  # the next reduce draws them anew


def retired_result(store: Store, job_id: str) -> Result | None:
    """The latest of them."""
    earlier = list_keys(store, keys.earlier_results(job_id))
    return documents.read(store, earlier[-1], Result) if earlier else None
