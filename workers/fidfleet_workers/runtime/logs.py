"""Service logs: one JSON object a line, with the job and shard being worked on, and no passwords.

Modules log through the standard `logging`. `structlog.contextvars.bound_contextvars` adds fields.
"""

import logging

from structlog import contextvars, processors, stdlib
from structlog.typing import EventDict

from fidfleet_storage.errors import redact


def log_as_json() -> None:
    """Log as JSON to stderr. Libraries log only warnings, as their debug output holds secrets."""
    fields = [
        processors.TimeStamper("iso", key="time"),
        processors.add_log_level,
        contextvars.merge_contextvars,
        processors.format_exc_info,
        _rename_and_redact,
    ]
    handler = logging.StreamHandler()
    handler.setFormatter(
        stdlib.ProcessorFormatter(processors.JSONRenderer(), foreign_pre_chain=fields)  # type: ignore[arg-type]
    )
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("fidfleet").setLevel(logging.DEBUG)
    logging.getLogger("fidfleet_workers").setLevel(logging.DEBUG)


def _rename_and_redact(logger: object, level: str, entry: EventDict) -> EventDict:
    for theirs, ours in (("event", "message"), ("exception", "traceback")):
        if theirs in entry:
            entry[ours] = redact(entry.pop(theirs))
    return entry
