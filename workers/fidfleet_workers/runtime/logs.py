"""Logs as one JSON object a line, with the job and shard in hand, and without credentials."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime

from fidfleet_storage.errors import redact

_context: ContextVar[Mapping[str, str]] = ContextVar("log_context")


@contextmanager
def log_context(fields: Mapping[str, str]) -> Iterator[None]:
    token = _context.set({**_context.get({}), **fields})
    try:
        yield
    finally:
        _context.reset(token)


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            **_context.get({}),
            "message": redact(record.getMessage()),
        }
        if record.exc_info:
            entry["traceback"] = redact(self.formatException(record.exc_info))
        return json.dumps(entry)


def log_as_json() -> None:
    """For a service's process. Libraries stay at warnings, since their details hold secrets."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("fidfleet").setLevel(logging.DEBUG)
    logging.getLogger("fidfleet_workers").setLevel(logging.DEBUG)
