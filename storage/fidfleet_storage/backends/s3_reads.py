"""Fetches whole objects with under half the CPU time that a boto3 call takes.

Most of such a call goes on building the request from the API's description, and on parsing the
reply by it, all under Python's lock. That limits a process to about 600 small objects a second.
Here botocore only signs, and urllib3 sends to the address that one ordinary call has used.
"""

import os
import re
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlsplit

import boto3
import urllib3
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSPreparedRequest, AWSRequest
from botocore.exceptions import BotoCoreError
from botocore.httpsession import get_cert_path
from botocore.utils import get_environ_proxies

CONNECTIONS = 64

_SIGNED_FOR = re.compile(r"AWS4-HMAC-SHA256 Credential=\S+/([^/]+)/s3/aws4_request,")


class DirectReads:
    """Repeats a successful GET of one bucket for its other keys.

    It gives up on anything unusual, such as a proxy or an error, and leaves that to boto3.
    """

    def __init__(self, session: boto3.Session, timeouts: tuple[float, float]) -> None:
        self._session = session
        self._timeout = urllib3.Timeout(connect=timeouts[0], read=timeouts[1])
        self._route: tuple[str, str | None, urllib3.HTTPConnectionPool] | None = None

    def learn(self, key: str, sent: AWSPreparedRequest) -> None:
        """Take the bucket's address and region from a request for `key` that has succeeded."""
        address = sent.url.removesuffix(_in_url(key))
        authorization = sent.headers.get("Authorization", b"")
        region = _SIGNED_FOR.match(os.fsdecode(authorization))
        is_usual = address != sent.url and bool(region or not authorization)
        if self._route or not is_usual or urlsplit(address).scheme in get_environ_proxies(address):
            return
        bundle = self._session._session.get_config_variable("ca_bundle")
        trusted = bundle or os.environ.get("REQUESTS_CA_BUNDLE") or get_cert_path(True)
        pools = urllib3.PoolManager(maxsize=CONNECTIONS, timeout=self._timeout, ca_certs=trusted)
        self._route = address, region and region[1], pools.connection_from_url(address)

    def get(self, key: str, etag: str, size: int) -> bytes | None:
        """Return an object that still has this ETag and size, or None to ask boto3 for it."""
        if self._route is None:
            return None
        address, region, pool = self._route
        request = AWSRequest("GET", url := address + _in_url(key), {"If-Match": etag})
        with suppress(BotoCoreError, urllib3.exceptions.HTTPError, OSError):
            if region:
                credentials: Any = self._session.get_credentials()
                S3SigV4Auth(credentials.get_frozen_credentials(), "s3", region).add_auth(request)
            path, headers = urlsplit(url).path, dict(request.headers.items())
            reply = pool.urlopen(
                "GET", path, headers=headers, retries=False, redirect=False, decode_content=False
            )
            if reply.status == 200 and len(reply.data) == size:
                return reply.data
        return None


def _in_url(key: str) -> str:
    return quote(key, safe="/~")
