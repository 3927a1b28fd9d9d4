"""Stores the labels of jobs, and finds them by job or by name.

A label is stored under its job, and if it has a name, under that name too. Its key ends in
`TIME.JOB.CONTENT.json`, where CONTENT is a copy of the label in base64. So one listing gives a
thousand labels, where reading them would take a request each. Only a label that is too long for a
key has no CONTENT, and must be read.
"""

import base64
import json
import logging
import re
import time
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from fidfleet_storage.backends.store import Store
from fidfleet_storage.digest import make_id
from fidfleet_storage.errors import Missing, Unreadable
from fidfleet_storage.formats import documents, keys
from fidfleet_storage.formats.layout import list_keys
from fidfleet_storage.records.labels import JobLabel, compact_json

log = logging.getLogger(__name__)

_MAX_CONTENT = 700  # an S3 key has at most 1,024 bytes, with the store's own prefix
_MAX_PART = 200  # a file's name has at most 255
_KEY_END = re.compile(r"/(\d+)\.(\w+)\.([\w/-]*)\.json$")


@dataclass(frozen=True, order=True)
class LabelKey:
    """The key of a stored label, taken apart. Keys sort by time."""

    time: float
    job: str
    content: str
    key: str

    @classmethod
    def parse(cls, key: str) -> Self:
        """Take apart a key that `content_of` knows as a label's."""
        found = _KEY_END.search(key)
        assert found
        return cls(int(found[1]) / 1e6, found[2], found[3].replace("/", ""), key)

    def read(self, store: Store) -> JobLabel:
        """Return the label. If it cannot be read, warn, and return one with only its time."""
        with suppress(ValueError, TypeError):  # the key holds no copy
            name, tags, options = json.loads(base64.urlsafe_b64decode(self.content + "=="))
            return JobLabel(name, tags, options, self.time)
        try:
            return documents.read(store, self.key, JobLabel)
        except (Missing, Unreadable) as error:
            log.warning("A name or tags of job %s cannot be read. %s", self.job, error)
            return JobLabel(time=self.time)


def label_keys(store: Store, job: str) -> list[LabelKey]:
    """Return the keys of a job's labels, oldest first."""
    return _parsed(list_keys(store, keys.labels(job)))


def read_labels(store: Store, job: str) -> list[JobLabel]:
    """Return a job's labels, oldest first."""
    return [each.read(store) for each in label_keys(store, job)]


def keys_named(store: Store, name: str) -> list[LabelKey]:
    """Return a key for each time that a job was scored under `name`, oldest first."""
    return _parsed(list_keys(store, _name_prefix(name)))


def add_label(store: Store, job: str, label: JobLabel) -> JobLabel:
    """Store a label of a job, and return it with its time set to now."""
    return _write(store, keys.labels(job), job, label)


def point_name_at(store: Store, job: str, label: JobLabel) -> None:
    """Make `job` the one that was last scored under the label's name, if there is a name."""
    if label.name is None:
        return
    last = [(each.job, each.content) for each in keys_named(store, label.name)[-1:]]
    if last != [(job, _content(label))]:
        _write(store, _name_prefix(label.name), job, label)


def normalised(text: str) -> str:
    """Return the form in which users' text is compared, since an accent has two encodings."""
    return unicodedata.normalize("NFC", text)


def _parsed(found: Iterable[str]) -> list[LabelKey]:
    return sorted(map(LabelKey.parse, found))


def _name_prefix(name: str) -> str:
    return keys.named(make_id(normalised(name)))


def _content(label: JobLabel) -> str:
    """The copy of a label that goes in its key, or "" if it is too long."""
    text = compact_json([label.name, label.tags, label.options])
    content = base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")
    return content if len(content) <= _MAX_CONTENT else ""


def _write(store: Store, prefix: str, job: str, label: JobLabel) -> JobLabel:
    content, microseconds = _content(label), time.time_ns() // 1000
    path = "/".join(content[i : i + _MAX_PART] for i in range(0, len(content), _MAX_PART))
    stamped = replace(label, time=microseconds / 1e6)
    documents.write(store, f"{prefix}{microseconds}.{job}.{path}.json", stamped)
    return stamped
