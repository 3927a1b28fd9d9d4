"""Fetches whole objects with under half the CPU time that a boto3 call takes.

Most of such a call goes on building the request from the API's description, and on parsing the
reply by it, all under Python's lock. That limits a process to about 600 small objects a second.
Here botocore only signs and sends, to the address that one ordinary call has been seen to use.
"""

import os
import re
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import boto3
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSPreparedRequest, AWSRequest
from botocore.exceptions import BotoCoreError
from botocore.httpsession import URLLib3Session
from botocore.utils import get_environ_proxies

CONNECTIONS = 64

_SIGNED_FOR = re.compile(r"AWS4-HMAC-SHA256 Credential=\S+/([^/]+)/s3/aws4_request,")


class DirectReads:
    """Repeats a successful GET of one bucket for its other keys.

    `get` gives up on anything unexpected, so that boto3 does all the retrying and explaining.
    """

    def __init__(self, session: boto3.Session, timeouts: tuple[float, float]) -> None:
        self._session, self._timeouts = session, timeouts
        self._route: tuple[str, str | None, URLLib3Session] | None = None

    def learn(self, key: str, sent: AWSPreparedRequest) -> None:
        """Take the bucket's address and region from a request for `key` that has succeeded."""
        address = sent.url.removesuffix(_in_url(key))
        authorization = sent.headers.get("Authorization", b"")
        region = _SIGNED_FOR.match(os.fsdecode(authorization))
        if self._route or address == sent.url or (authorization and not region):
            return
        bundle = self._session._session.get_config_variable("ca_bundle")
        options: dict[str, Any] = {
            "verify": bundle or os.environ.get("REQUESTS_CA_BUNDLE", True),
            "proxies": get_environ_proxies(address),
            "timeout": self._timeouts,
        }
        http = URLLib3Session(**options, max_pool_connections=CONNECTIONS)
        self._route = address, region and region[1], http

    def get(self, key: str, etag: str, size: int) -> bytes | None:
        """Return an object that still has this ETag and size, or None to ask boto3 for it."""
        if self._route is None:
            return None
        address, region, http = self._route
        url = address + _in_url(key)
        request = AWSRequest("GET", url, {"If-Match": etag})
        with suppress(BotoCoreError):
            if region:
                credentials: Any = self._session.get_credentials()
                S3SigV4Auth(credentials.get_frozen_credentials(), "s3", region).add_auth(request)
            headers: Any = dict(request.headers.items())
            reply = http.send(AWSPreparedRequest("GET", url, headers, None, False))
            if reply.status_code == 200 and len(reply.content) == size:
                return reply.content
        return None


def _in_url(key: str) -> str:
    return quote(key, safe="/~")
