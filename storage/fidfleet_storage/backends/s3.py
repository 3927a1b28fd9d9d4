"""A store in an S3 bucket. The credentials and endpoint come from boto3's usual settings.

If there are no credentials, a public bucket can still be read.
"""

import os
import threading
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import boto3
from botocore import UNSIGNED
from botocore import exceptions as boto
from botocore.config import Config

from fidfleet_storage.backends.s3_reads import CONNECTIONS, DirectReads
from fidfleet_storage.backends.s3_uploads import md5, upload
from fidfleet_storage.backends.write_id import current_write
from fidfleet_storage.errors import BadInput, Missing, Unavailable, WorkerUnusable, describe
from fidfleet_storage.records.objects import StoredObject

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_TIMEOUTS = 5, 60  # seconds to connect, and between two reads
_CONFIG = Config(
    connect_timeout=_TIMEOUTS[0],
    read_timeout=_TIMEOUTS[1],
    max_pool_connections=CONNECTIONS,
    retries={"mode": "standard", "total_max_attempts": 3},
    # We send Content-MD5, which every S3 server checks, and verify our own hash on reading.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)
_CONNECTION_ERRORS = (
    boto.ConnectionError,
    boto.HTTPClientError,
    boto.IncompleteReadError,
    boto.CredentialRetrievalError,
)
_TRANSIENT_STATUSES = {408, 409, 429}  # AWS answers 409 when conditional writes race
_TRANSIENT_CODES = {"RequestTimeout", "BadDigest", "IncompleteBody", "NoSuchUpload"}
_WRITE_ID = "fidfleet-write"  # in an object's metadata
_SET_CREDENTIALS = "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."


class PreconditionFailed(BadInput):
    """A conditional request failed, because the key exists already or its ETag has changed."""


class S3Store:
    """Implements `Store` under `s3://bucket/prefix`.

    It also has ranged reads, for users' inputs on S3.
    """

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._bucket, _, prefix = self.url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        with self._translating_errors(""):
            session = boto3.Session()
            self._is_anonymous = session.get_credentials() is None
            signing = Config(signature_version=UNSIGNED) if self._is_anonymous else Config()
            self._client: S3Client = session.client("s3", config=_CONFIG.merge(signing))
        self._direct, self._last = DirectReads(session, _TIMEOUTS), threading.local()
        self._client.meta.events.register("before-send.s3.GetObject", self._note_request)

    def create(self, key: str, data: bytes) -> bool:
        write = current_write()
        with suppress(PreconditionFailed), self._writing(key):
            try:
                upload(self._client, self._address(key), data, {_WRITE_ID: write.id})
            except boto.ClientError as error:
                # An earlier attempt, boto's or ours, may have succeeded and lost its reply. This
                # one then finds the key taken, or its multipart upload already complete.
                retried = error.response.get("ResponseMetadata", {}).get("RetryAttempts")
                if not ((retried or write.is_retry) and self._write_id(key) == write.id):
                    raise
            return True
        return False

    def get(self, key: str) -> bytes:
        with self._translating_errors(key):
            return self._client.get_object(**self._address(key))["Body"].read()

    def exists(self, key: str) -> bool:
        try:
            self.stat(key)
        except Missing:
            return False
        return True

    def keys(self, prefix: str) -> list[str]:
        return sorted(found.key for found in self.objects(prefix))

    def delete(self, key: str) -> None:
        with self._writing(key):
            self._client.delete_object(**self._address(key))

    def stat(self, key: str) -> StoredObject:
        """Return an object's size, modification time and ETag, or raise `Missing`."""
        with self._translating_errors(key):
            reply = self._client.head_object(**self._address(key))
        return StoredObject(
            key, reply["ContentLength"], reply["LastModified"].timestamp(), reply["ETag"]
        )

    def objects(self, prefix: str) -> Iterator[StoredObject]:
        pages = self._client.get_paginator("list_objects_v2")
        with self._translating_errors(prefix):
            for page in pages.paginate(Bucket=self._bucket, Prefix=self._prefix + prefix):
                yield from self._listed(page)

    def scan(self, prefixes: Sequence[str]) -> dict[str, list[StoredObject]]:
        shared = os.path.commonprefix([prefixes[0], prefixes[-1]])  # noqa: RUF071 (not paths)
        with self._translating_errors(shared):
            page = self._client.list_objects_v2(
                Bucket=self._bucket,
                Prefix=self._prefix + shared,
                # Stops short of the folder's name, since SeaweedFS would skip that whole folder.
                StartAfter=self._prefix + prefixes[0][:-2],
            )
        listed = self._listed(page)
        found: dict[str, list[StoredObject]] = {}
        for prefix in prefixes:
            # The next page may hold more of the prefix that this one ends in.
            if page["IsTruncated"] and (not listed or listed[-1].key[: len(prefix)] <= prefix):
                break
            found[prefix] = []
        for each in listed:
            prefix = prefixes[bisect_right(prefixes, each.key) - 1]
            if prefix in found and each.key.startswith(prefix):
                found[prefix].append(each)
        return found

    def read_range(self, key: str, etag: str, start: int, stop: int) -> bytes:
        """Read bytes `start` to `stop - 1` of an object.

        Raises `PreconditionFailed` if the object no longer has the ETag `etag`.
        """
        with self._translating_errors(key):
            span = f"bytes={start}-{stop - 1}"
            reply = self._client.get_object(**self._address(key), IfMatch=etag, Range=span)
            return reply["Body"].read()

    def read_small(self, key: str, etag: str, size: int) -> bytes:
        """Like `read_range` of a whole object, but quicker where there are many."""
        data = self._direct.get(self._prefix + key, etag, size)
        if data is None:
            data = self.read_range(key, etag, 0, size)
            self._direct.learn(self._prefix + key, self._last.request)
        return data

    def replace(self, key: str, data: bytes, content_type: str = "binary/octet-stream") -> None:
        """Write an object, overwriting any that exists. A published site gives its type."""
        with self._writing(key):
            self._client.put_object(
                **self._address(key), Body=data, ContentMD5=md5(data), ContentType=content_type
            )

    def _note_request(self, request: object, **event: object) -> None:
        self._last.request = request

    def _write_id(self, key: str) -> str | None:
        """Return the id of the write that made an object, if there is one."""
        with suppress(Missing), self._translating_errors(key):
            metadata = self._client.head_object(**self._address(key))["Metadata"]
            # Servers differ in how they capitalise the names.
            return {name.lower(): value for name, value in metadata.items()}.get(_WRITE_ID)
        return None

    def _listed(self, page: Any) -> list[StoredObject]:
        return [
            StoredObject(
                item["Key"].removeprefix(self._prefix),
                item["Size"],
                item["LastModified"].timestamp(),
                item["ETag"],
            )
            for item in page.get("Contents", [])
        ]

    def _address(self, key: str) -> dict[str, Any]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    @contextmanager
    def _writing(self, key: str) -> Iterator[None]:
        if self._is_anonymous:
            raise WorkerUnusable(
                f"Cannot write to {self.url}, because no AWS credentials were found. "
                f"{_SET_CREDENTIALS} Or use a folder of your own."
            )
        with self._translating_errors(key):
            yield

    @contextmanager
    def _translating_errors(self, key: str) -> Iterator[None]:
        try:
            yield
        except boto.ClientError as error:
            raise self._convert_error(error, key) from error
        except _CONNECTION_ERRORS as error:
            raise Unavailable(
                f"Cannot reach {self.url} ({describe(error)}). "
                "Check that the server is up, and AWS_ENDPOINT_URL if it is not AWS."
            ) from error
        except (boto.BotoCoreError, ValueError) as error:
            raise WorkerUnusable(
                f"Cannot use {self.url} ({describe(error)}). Check the bucket's name, "
                "AWS_ENDPOINT_URL, and AWS_PROFILE or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            ) from error

    def _convert_error(self, error: boto.ClientError, key: str) -> Exception:
        # Report only the error code, because a server's message can quote the access key.
        code = error.response.get("Error", {}).get("Code", "")
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        answer = status if code == str(status) else f"{status} {code}"  # HEAD's reply has no code
        if code == "NoSuchBucket":
            return WorkerUnusable(
                f"The bucket of {self.url} does not exist. Create it, or fix the URL."
            )
        if status == 404 and code not in _TRANSIENT_CODES:
            return Missing(f"{self.url}/{key} does not exist.")
        if status == 412:
            return PreconditionFailed(
                f"{self.url}/{key} changed after the job was submitted. Submit it again."
            )
        if status == 501 or code == "EntityTooLarge":
            return WorkerUnusable(
                f"{self.url} cannot do what a store must ({answer}), such as put-if-absent "
                "(If-None-Match) and large objects. Update the S3 server, or use a shared folder."
            )
        if status >= 500 or status in _TRANSIENT_STATUSES or code in _TRANSIENT_CODES:
            return Unavailable(f"{self.url} answered {answer}. Check the S3 server.")
        if self._is_anonymous:
            return WorkerUnusable(
                f"{self.url} is not public ({answer}), and no AWS credentials were found. "
                + _SET_CREDENTIALS
            )
        return WorkerUnusable(
            f"{self.url} refused access ({answer}). "
            "Check your AWS credentials and the bucket's policy."
        )
