"""The monitor: a read-only page, metrics and a health check, all from the latest snapshot."""

import json
import logging
import threading
import time
from dataclasses import asdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from prometheus_client import CONTENT_TYPE_LATEST

from fidfleet.monitor.prometheus import exposition
from fidfleet.monitor.snapshot import FleetObserver, Snapshot
from fidfleet.monitor.tables import age_note, sections
from fidfleet.report.pages import render
from fidfleet_storage.errors import BadInput

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 2
_STALE_SECONDS = 25


class Monitor(ThreadingHTTPServer):
    """An HTTP server that answers from a snapshot, which a background thread refreshes.

    Requests therefore never wait for the store or Redis, and more viewers add no load to them.
    """

    def __init__(self, host: str, port: int, observer: FleetObserver) -> None:
        try:
            super().__init__((host, port), _Handler)
        except (OSError, OverflowError) as error:
            raise BadInput(
                f"Cannot listen on {host}:{port}: {error}. Choose another --port."
            ) from error
        self._observer, self._latest = observer, Snapshot(0)
        self._has_snapshot = threading.Event()
        threading.Thread(target=self._refresh_forever, daemon=True).start()

    def snapshot(self) -> Snapshot:
        """Return the latest snapshot, or one that reports an outage if it is too old."""
        self._has_snapshot.wait(5)
        if time.time() - self._latest.time > _STALE_SECONDS:
            problems = ["The store is not answering in time."]
            return Snapshot(time.time(), store_up=False, problems=problems)
        return self._latest

    def _refresh_forever(self) -> None:
        while True:
            try:
                self._latest = self._observer.snapshot()
            except Exception:  # the page is needed most when something is broken
                log.exception("Could not take a snapshot of the fleet")
            self._has_snapshot.set()
            time.sleep(_REFRESH_SECONDS)


class _Handler(BaseHTTPRequestHandler):
    """Answers one request from the server's latest snapshot."""

    server: Monitor
    timeout = 20

    def do_GET(self) -> None:
        """Serve the page, /metrics, /status.json or /healthz."""
        now = self.server.snapshot()
        match urlsplit(self.path).path:
            case "/":
                moment = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(now.time))
                values = {"time": moment, "problems": now.problems, "sections": sections(now)}
                page = render("monitor.html", values | {"age": age_note(now) or ""})
                self._respond(200, "text/html; charset=utf-8", page.encode())
            case "/metrics":
                self._respond(200, CONTENT_TYPE_LATEST, exposition(now))
            case "/status.json":
                self._respond(200, "application/json", json.dumps(asdict(now)).encode())
            case "/healthz":
                up = now.store_up and now.broker_up is not False
                text = "ok" if up else "\n".join(now.problems)
                self._respond(200 if up else 503, "text/plain; charset=utf-8", f"{text}\n".encode())
            case _:
                self.send_error(404)

    def log_message(self, format: str, *args: object) -> None:
        """Log no requests, because a line for every scrape would hide the other messages."""

    def _respond(self, status: int, content_type: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(body)
