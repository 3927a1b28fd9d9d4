"""Posts alerts to a Slack-compatible webhook."""

import html
import http.client
import json
import logging
import urllib.request
from dataclasses import dataclass

from fidfleet_storage.backends.store import Store
from fidfleet_storage.digest import make_id
from fidfleet_storage.formats import documents, keys

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WebhookNotifier:
    """Sends each of a watch's alerts once, and records in the store which were sent.

    Attributes:
        url: The webhook, if there is one. It is a secret, and is never stored or logged.
    """

    store: Store
    watch: str
    url: str | None

    def send(self, identity: object, text: str) -> None:
        """Post `text`, unless an alert with the same `identity` (any JSON value) was sent.

        If the post fails, the next pass retries it.
        """
        key = f"{keys.SERIES}{self.watch}/told/{make_id(identity)}.json"
        if not self.store.exists(key) and self._post(f"{self.watch}: {text}"):
            documents.write(self.store, key, text)

    def _post(self, text: str) -> bool:
        if self.url is None:
            return True  # counts as sent, so that a webhook added later gets no old alerts
        # Slack reads <…> as a link or a mention.
        body = json.dumps({"text": html.escape(text, quote=False), "mrkdwn": False}).encode()
        try:
            request = urllib.request.Request(self.url, body, {"Content-Type": "application/json"})
            urllib.request.urlopen(request, timeout=20).close()
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "code", type(error).__name__)
            log.warning("The webhook of watch %s failed (%s). Check its URL.", self.watch, cause)
            return False
        return True
