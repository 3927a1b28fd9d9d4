"""Finds the checkpoints that match a watch's pattern, without reading them."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from fnmatch import fnmatchcase
from pathlib import Path

from fidfleet_storage.digest import make_id
from fidfleet_workers.sources.locations import walk
from fidfleet_workers.sources.names import is_hidden

_COUNT = r"(\d+(?:\.\d+(?=[km](?![a-z])))?)([km](?![a-z]))?"
_NAMED_STEP = re.compile(rf"(?:step|iter(?:ation)?)s?[-_= ]?{_COUNT}")
_WHOLE_NUMBER = re.compile(rf"(?<!\d\.)(?<!\d){_COUNT}(?!\.?\d)")
# With a digit beside it, as in step-*000.pt, the wildcard is only a part of the number.
_ONE_WILDCARD = re.compile(r"([^*?\[]*[^*?\[\d]|)\*([-_.][^*?\[]*|)")
_THOUSANDS_SEPARATOR = re.compile(r"[_,](?=\d{3}(?!\d))")
_NO_STEP = re.compile(r"(?:fp|bf|float)\d\d|\d+x\d+|\d+px|(?<![a-z])v\d+|\.[a-z]\w*$")

# Increase this to have every checkpoint planned again, which detects superseded scores.
_STAMP_REVISION = 2

_Files = dict[str, tuple[float, object]]
"""Maps each name in a checkpoint ("" for a single file) to its modification time, and to metadata
that any write changes.
"""


@dataclass(frozen=True)
class Candidate:
    """A file or folder that matches a watch's pattern.

    Attributes:
        step: The training step in its name, if there is one.
        modified: The Unix time of its newest file.
        stamp: A hash of its path and file metadata. It only avoids reading an unchanged file again,
            since a checkpoint is identified by its bytes.
        complete: False while a folder lacks its marker file.
    """

    location: str
    step: int | None
    modified: float
    stamp: str
    complete: bool


def find_checkpoints(pattern: str, marker: str | None) -> list[Candidate]:
    """List the checkpoints that match a local or S3 glob, by step and then by time.

    `marker` names a file that training writes into a checkpoint folder when it is complete.
    """
    pattern = pattern.rstrip("/")
    found = _on_s3(pattern) if pattern.startswith("s3://") else _on_disk(pattern)
    varying = next((i for i, part in enumerate(pattern.split("/")) if glob.has_magic(part)), None)
    depth = 1 if varying is None else pattern.count("/") + 1 - varying
    candidates = [
        Candidate(
            location,
            step_of("/".join(location.split("/")[-depth:]), pattern.rpartition("/")[2]),
            max(modified for modified, _ in files.values()),
            make_id(location, files, _STAMP_REVISION),
            complete=marker is None or marker in files or "" in files,
        )
        for location, files in found
        if files
    ]
    return sorted(candidates, key=lambda c: (c.step is None, c.step, c.modified, c.location))


def step_of(name: str, pattern: str = "") -> int | None:
    """Read the training step from a checkpoint's name.

    It is the number that the one * of the file pattern `pattern` matches; or else the number after
    "step" or "iter"; or else the last whole number that is not a size, precision or version.
    """
    name = name.lower()
    found = (
        _wildcard_count(name.rpartition("/")[2], pattern.lower())
        or _NAMED_STEP.findall(name)
        or _WHOLE_NUMBER.findall(_NO_STEP.sub(" ", name))
    )
    if not found:
        return None
    digits, unit = found[-1]
    return int(Decimal(digits) * {"": 1, "k": 1000, "m": 1_000_000}[unit])


def _wildcard_count(name: str, pattern: str) -> list[tuple[str, ...]]:
    around = _ONE_WILDCARD.fullmatch(pattern)
    wild = name.removeprefix(around[1]).removesuffix(around[2]) if around else ""
    count = re.fullmatch(_COUNT, _THOUSANDS_SEPARATOR.sub("", wild))
    return [count.groups("")] if count else []


def _on_disk(pattern: str) -> Iterator[tuple[str, _Files]]:
    for location in glob.glob(os.path.expanduser(pattern)):
        path, files = Path(location), dict[str, tuple[float, object]]()
        for name, file in (walk(path) if path.is_dir() else {"": path}).items():
            with suppress(FileNotFoundError):  # training may delete old checkpoints at any time
                status = file.stat()
                files[name] = status.st_mtime, (status.st_size, status.st_ctime_ns, status.st_ino)
        yield location, files


def _on_s3(pattern: str) -> Iterator[tuple[str, _Files]]:
    from fidfleet_workers.sources.remote import split_url  # boto3 is slow to import

    bucket, key_pattern = split_url(pattern)
    wanted, found = key_pattern.split("/"), defaultdict[str, _Files](dict)
    for each in bucket.objects(re.split(r"[*?\[]", key_pattern)[0]):
        parts = each.key.split("/")
        own, inner = parts[: len(wanted)], "/".join(parts[len(wanted) :])
        matches = len(own) == len(wanted) and all(map(fnmatchcase, own, wanted))
        if matches and parts[-1] and not is_hidden(own[-1]):
            found[f"{bucket.url}/{'/'.join(own)}"][inner] = each.modified, each.etag
    return iter(found.items())
