"""Sends an object to S3 unless its key exists: in one request, or in parts if it is large."""

import base64
import hashlib
import math
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from botocore.exceptions import BotoCoreError, ClientError

from fidfleet_storage.prefetch import prefetch_map

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import CompletedPartTypeDef

# S3 takes 5 GB in one request. Parts start well below that, since a failure repeats only one part.
MULTIPART_BYTES = 256 << 20
PART_BYTES = 64 << 20
_MAX_PARTS = 10_000
_PARTS_AT_ONCE = 3


def upload(
    client: "S3Client", address: dict[str, Any], data: bytes, metadata: dict[str, str]
) -> None:
    """Store `data` at `address`, a Bucket and Key. Raises boto's errors, with 412 if it exists."""
    if len(data) > MULTIPART_BYTES:
        _upload_parts(client, address, data, metadata)
    else:
        client.put_object(
            **address, Body=data, ContentMD5=md5(data), Metadata=metadata, IfNoneMatch="*"
        )


def _upload_parts(
    client: "S3Client", address: dict[str, Any], data: bytes, metadata: dict[str, str]
) -> None:
    """Make a multipart upload. boto3's own cannot send an MD5 with each part."""
    size = max(PART_BYTES, math.ceil(len(data) / _MAX_PARTS))
    started = client.create_multipart_upload(**address, Metadata=metadata)
    target: dict[str, Any] = address | {"UploadId": started["UploadId"]}

    def send(start: int) -> "CompletedPartTypeDef":
        part, number = data[start : start + size], start // size + 1
        reply = client.upload_part(**target, PartNumber=number, Body=part, ContentMD5=md5(part))
        return {"PartNumber": number, "ETag": reply["ETag"]}

    try:
        parts = list(prefetch_map(send, range(0, len(data), size), _PARTS_AT_ONCE))
        client.complete_multipart_upload(
            **target, MultipartUpload={"Parts": parts}, IfNoneMatch="*"
        )
    except BaseException:
        # S3 charges for the parts until then. The first error is the one to report.
        with suppress(BotoCoreError, ClientError):
            client.abort_multipart_upload(**target)
        raise


def md5(data: bytes) -> str:
    """Return the checksum that S3 takes as ContentMD5."""
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
