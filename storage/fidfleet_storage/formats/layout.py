"""What each key of a store holds. Any other key is a stray file, and is left alone."""

import re
from typing import Literal

from fidfleet_storage.backends.store import Store
from fidfleet_storage.formats import keys
from fidfleet_storage.records.boards import EntryEvent, Rules
from fidfleet_storage.records.job import Event, Failure, GcHold, Job, Round, Submission
from fidfleet_storage.records.labels import JobLabel
from fidfleet_storage.records.nightly import Pass, Point, SeenCheckpoint
from fidfleet_storage.records.objects import Manifest, UploadHold
from fidfleet_storage.records.report import ReportImages
from fidfleet_storage.records.result import Result, Superseded
from fidfleet_storage.records.sets import Attachment, ImageSet, Listing, SampleList

Content = type | Literal["hdf5", "chunk"]
"""The type of a record, or one of the two kinds of object that are not records."""

_NAME = r"[A-Za-z0-9][\w.-]*"
_ID = r"\w+"
_LABEL = r"\d+\.\w+\.[\w/-]*\.json"

_CONTENTS: dict[str, Content] = {
    keys.STORE_ID: str,
    rf"{keys.SHARDS}{_ID}/(?:{keys.PART}\d+-\d+/)?[\w-]+\.h5": "hdf5",
    rf"{keys.FACTORS}{_ID}(?:{keys.TF32})?\.h5": "hdf5",
    rf"{keys.STATISTICS}{_ID}\.h5": "hdf5",
    rf"{keys.CHUNKS}[0-9a-f]{{64}}": "chunk",
    rf"{keys.BUNDLES}{_ID}\.json": Manifest,
    rf"{keys.BUNDLES}{_ID}\.incomplete": str,
    rf"{keys.LISTINGS}{_ID}\.json": Listing,
    rf"{keys.SAMPLE_LISTS}{_ID}\.json": SampleList,
    rf"{keys.WEIGHTS}{_ID}": Attachment,
    rf"{keys.REFERENCES}{_NAME}\.json": ImageSet,
    rf"{keys.JOBS}{_ID}/job\.json": Job,
    rf"{keys.JOBS}{_ID}/(?:result|earlier/\d+)\.json": Result,
    rf"{keys.SETS}{_ID}/faults/[\w-]+\.json": Superseded,
    rf"{keys.SETS}{_ID}/(?:rechecked|inspected)\.json": str,
    rf"{keys.JOBS}{_ID}/influences\.h5": "hdf5",
    rf"{keys.JOBS}{_ID}/exhibits\.json": ReportImages,
    rf"{keys.JOBS}{_ID}/submissions/\d+\.json": Submission,
    rf"{keys.JOBS}{_ID}/events/\d+/{_ID}\.json": Event,
    rf"{keys.JOBS}{_ID}/failure\.json": Event,
    rf"{keys.JOBS}{_ID}/labels/{_LABEL}": JobLabel,
    rf"{keys.JOB_NAMES}{_ID}/{_LABEL}": JobLabel,
    rf"{keys.OPEN}{_ID}\.\d+": Round,
    rf"{keys.FAILURES}\d+/[\d.]+-{_ID}\.[a-z]+": Failure,
    rf"{keys.BOARDS}rules/{_NAME}\.json": Rules,
    rf"{keys.BOARDS}entries/{_NAME}/{_ID}/\d+\.json": EntryEvent,
    rf"{keys.SERIES}{_NAME}/{_ID}/points/{_ID}\.json": Point,
    rf"{keys.SERIES}{_NAME}/{_ID}/seen/{_ID}\.json": SeenCheckpoint,
    rf"{keys.SERIES}{_NAME}/{_ID}/released/{_ID}": str,
    rf"{keys.SERIES}{_NAME}/(?:told|tidied)/{_ID}\.json": str,
    rf"{keys.PASSES}{_NAME}/[\d.]+-{_ID}\.(?:ok|failed)": Pass,
    rf"{keys.UPLOAD_HOLDS}{_ID}": UploadHold,
    rf"{keys.GC_HOLDS}{_ID}": GcHold,
    rf"{keys.LOCKS}{_NAME}/\d+": float,
}
GC_ROOTS = (keys.REFERENCES, keys.BOARDS, keys.SERIES, keys.WEIGHTS)
"""However old a record under these prefixes is, gc spares whatever its `keeps()` lists."""

_KEY = re.compile("|".join(f"({pattern})" for pattern in _CONTENTS))
_BY_GROUP = dict(enumerate(_CONTENTS.values(), start=1))


def content_of(key: str) -> Content | None:
    """Return what a key holds, or None for a stray file such as .DS_Store or .nfs0001."""
    found = _KEY.fullmatch(key)
    return _BY_GROUP[found.lastindex] if found and found.lastindex else None


def list_keys(store: Store, prefix: str) -> list[str]:
    """Return the keys that start with `prefix`, sorted, without stray files."""
    return [key for key in store.keys(prefix) if content_of(key)]
