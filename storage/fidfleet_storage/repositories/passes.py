"""The outcome of each watch's latest passes, which the scheduler and the monitor read."""

import logging
import uuid
from collections.abc import Callable

from fidfleet_storage.backends.store import Store
from fidfleet_storage.errors import Unreadable
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.formats.layout import list_keys
from fidfleet_storage.records.nightly import Pass

log = logging.getLogger(__name__)

_PASSES_KEPT = 10


def record_pass(store: Store, done: Pass) -> None:
    """Store a pass, and delete the watch's older ones except the last few and the last success."""
    prefix, outcome = f"{keys.PASSES}{done.watch}/", "failed" if done.error else "ok"
    documents.write(store, f"{prefix}{done.time:017.6f}-{uuid.uuid4().hex[:6]}.{outcome}", done)
    names = list_keys(store, prefix)
    successes = [key for key in names if key.endswith(".ok")]
    for key in set(names[:-_PASSES_KEPT]) - set(successes[-1:]):
        store.delete(key)


def last_passes(
    store: Store, report: Callable[[str], None] = log.warning
) -> dict[str, tuple[Pass, Pass | None]]:
    """Return, by watch, its latest pass, and the latest that succeeded.

    A pass that cannot be read counts as failed, and `report` is called with the reason.
    """
    names = list_keys(store, keys.PASSES)
    latest = {key.split("/")[2]: key for key in names}
    good = {key.split("/")[2]: key for key in names if key.endswith(".ok")}
    passes = {}
    for key in {*latest.values(), *good.values()}:
        try:
            passes[key] = documents.read(store, key, Pass)
        except Unreadable as error:
            report(str(error))
            _, _, watch, name = key.split("/")
            passes[key] = Pass(watch, float(name.partition("-")[0]), error=str(error))
    return {watch: (passes[key], passes.get(good.get(watch, ""))) for watch, key in latest.items()}
