"""Finds the job that a user means by an id, the start of an id, or a name."""

import logging
import re

from fidfleet.results.labels import has_tags, readings_of
from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import BadInput
from fidfleet_storage.formats import keys
from fidfleet_storage.records.labels import JobLabel, time_text
from fidfleet_storage.repositories.labels import keys_named

log = logging.getLogger(__name__)


def find_job_id(store: Store, name: str) -> str:
    """Return the full id of a job, given its id, the start of that, its name, or NAME@KEY=VALUE.

    An id wins over a name. A name that several jobs share means the one that was last scored under
    it. Either choice is logged as a warning.
    """
    found = store.keys(keys.JOBS + name) if re.fullmatch("[0-9a-f]{4,}", name) else []
    ids = sorted({job for key in found if key == keys.job(job := key.split("/")[2])})
    if ids == [name]:
        return name
    named = _jobs_named(store, name)
    if len(ids) == 1:
        if others := [job for job in named if job != ids[0]]:
            also = f"It is also the name of job {others[0]}."
            log.warning("%s", f"Taking job {ids[0]}, whose id starts with {name}. {also}")
        return ids[0]
    if not named:
        problem = f"Several jobs start with {name}" if ids else f"There is no job {name!r}"
        raise BadInput(
            f"{problem} in the store {store.url}. Check --store, and find the job's id or name "
            "with: fidfleet list"
        )
    job, label = next(iter(named.items()))
    if len(named) > 1:
        log.warning(
            "%s",
            f"{len(named):,} jobs match {name!r}. Taking the one last scored: {job}, {label}, of "
            f"{time_text(label.time)}. For another, give its id, or NAME@KEY=VALUE with its tag.",
        )
    return job


def _jobs_named(store: Store, text: str) -> dict[str, JobLabel]:
    """Return the label of each job that `text` names, by id, with the last scored first."""
    for name, tags in readings_of(text):
        found: dict[str, JobLabel] = {}
        for key in reversed(keys_named(store, name)):
            # Without tags to compare, only the first label is shown, so the rest are not read.
            label = key.read(store) if tags or not found else JobLabel()
            if has_tags(label, tags):
                found.setdefault(key.job, label)
        if found:
            return found
    return {}
